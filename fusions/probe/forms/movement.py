"""Operators that move elements to places which their shapes and attributes decide."""

import math
from typing import Any

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft, Twist
from fusions.probe.forms.table import form

_COUNTS = (2, 1, 3, 4, 7, 8, 9, 17, 40)
"""Of operands: around the number of buffers that a kernel may bind."""


@form("Transpose", variety=2)
def _transpose(d: Draft) -> Case:
    rank = d.rank()
    return d.node(d.data(d.shape(rank)), perm=d.dice.maybe(d.dice.shuffled(range(rank)), 0.9))


@form("Reshape", variety=0.4)
def _reshape(d: Draft) -> Case:
    shape = d.shape(d.rank())
    return d.node(d.data(shape), shape=d.dice.pick([-1], shape[::-1], [1, *shape]), allowzero=1)


@form("Flatten", "Shape", variety=0.4)
def _flatten(d: Draft) -> Case:
    rank = d.rank(1)
    return d.node(d.data(d.shape(rank)), axis=d.axis(rank), start=d.dice.maybe(d.axis(rank)))


@form("Squeeze", "Unsqueeze", variety=0.4)
def _squeeze(d: Draft) -> Case:
    shape = d.shape(d.rank(0, 5))
    at = d.dice.between(0, len(shape))
    given = [*shape[:at], 1, *shape[at:]] if d.op == "Squeeze" else shape
    return d.node(d.data(given), axes=[d.spelt(at, len(shape) + 1)])


@form("Expand", variety=2)
def _expand(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    return d.node(d.data(d.broadcast_to(shape)), shape=d.broadcast_to(shape) or [1])


@form("Tile")
def _tile(d: Draft) -> Case:
    shape = d.shape(d.rank(1), 500)
    least = 0 if d.twist is Twist.EMPTY else 1
    most = 1 if d.twist is Twist.MANY_ELEMENTS else 3
    return d.node(d.data(shape), repeats=[d.dice.between(least, most) for _ in shape])


def _pieces(d: Draft) -> tuple[list[int], int, list[int]]:
    """Return a shape, an axis, and the lengths of some pieces along it."""
    shape = d.shape(d.rank(1), 300)
    axis = d.dice.between(0, len(shape) - 1)
    count = 2 if d.twist is Twist.MANY_ELEMENTS else d.dice.among(_COUNTS)
    lengths = [shape[axis], *(d.length(9) for _ in range(count - 1))]
    if d.twist is Twist.MANY_ELEMENTS or d.dice.chance(0.3):
        lengths = [shape[axis]] * min(count, 2 if shape[axis] > 300 else count)
    return shape, axis, d.dice.shuffled(lengths) if d.twist is Twist.EMPTY else lengths


@form("Concat", variety=2)
def _concat(d: Draft) -> Case:
    shape, axis, lengths = _pieces(d)
    parts = [d.data([*shape[:axis], length, *shape[axis + 1 :]]) for length in lengths]
    return d.node(*parts, axis=d.spelt(axis, len(shape)))


@form("Split", variety=3)
def _split(d: Draft) -> Case:
    shape, axis, lengths = _pieces(d)
    is_implied = len(set(lengths)) == 1 and d.dice.chance()
    shape[axis] = sum(lengths)
    if is_implied and d.takes("num_outputs") and lengths[0] > 1 and d.dice.chance():
        shape[axis] -= 1
    return d.node(
        d.data(shape),
        outputs=len(lengths),
        axis=d.spelt(axis, len(shape)),
        split=None if is_implied else lengths,
        num_outputs=len(lengths) if is_implied else None,
    )


@form("Slice", variety=5)
def _slice(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    kind = Type.INT32 if d.takes("steps") and d.dice.chance(0.15) else Type.INT64
    axes = d.axes(len(shape))
    bounds: dict[str, list[int]] = {"starts": [], "ends": [], "steps": []}
    for axis in axes:
        length = shape[axis]
        step = d.dice.pick(1, 1, 1, 2, 3, -1, -1, -2, -3) if d.takes("steps") else 1
        first, last = sorted(length * d.dice.between(0, 8) // 9 for _ in range(2))
        start, end = (first, last + 1) if step > 0 else (last, first - 1)
        if d.dice.chance(0.3) or end < 0:
            end = int(kind.max) if step > 0 else d.dice.pick(int(kind.min) + 1, -length - 1)
        if d.dice.chance(0.05):
            start, end = end, start
        bounds["starts"].append(
            start - length if 0 <= start < length and d.dice.chance() else start
        )
        bounds["ends"].append(end - length if 0 <= end < length and d.dice.chance() else end)
        bounds["steps"].append(step)
    if set(bounds["steps"]) == {1} and d.dice.chance():
        del bounds["steps"]
    if axes != list(range(len(axes))) or d.dice.chance():
        bounds["axes"] = axes
    given: dict[str, Any] = {
        k: d.given(v, kind) if d.takes("steps") else v for k, v in bounds.items()
    }
    return d.node(d.data(shape), **given)


@form("Pad", variety=4)
def _pad(d: Draft) -> Case:
    shape = d.shape(d.rank(1), 1000)
    modes = ["constant", "reflect", "edge", *(["wrap"] if d.opset >= 19 else [])]
    mode = d.dice.among(modes)
    axes = d.axes(len(shape)) if d.takes("axes") and d.dice.chance(0.3) else None

    def amount(length: int) -> int:
        if not d.dice.chance(0.4) or d.twist is Twist.MANY_ELEMENTS:
            return 0
        if length > 2 and d.dice.chance(0.15):
            return -1
        return d.dice.between(0, min(3, max(length - 1, 0)) if mode == "reflect" else 3)

    lengths = [shape[axis] for axis in axes or range(len(shape))]
    fill = d.dice.maybe(1.5 if d.is_float else 3) if mode == "constant" else None
    pads = [amount(length) for length in (*lengths, *lengths)]
    return d.node(d.data(shape), mode=mode, pads=pads, axes=axes, constant_value=fill, value=fill)


@form("DepthToSpace")
def _depth_to_space(d: Draft) -> Case:
    block = d.dice.pick(2, 1, 3, 4)
    shape = [d.rows(3), d.length(9) * block**2, d.length(9), d.length(9)]
    return d.node(d.data(shape), blocksize=block, mode=d.dice.pick(None, "CRD", "DCR"))


@form("Trilu")
def _trilu(d: Draft) -> Case:
    shift = d.given(d.dice.pick(0, 1, -1, 5, -40), Type.INT64)
    return d.node(d.data(d.shape(d.rank(2))), d.dice.maybe(shift), upper=d.dice.maybe(0))


@form("Range")
def _range(d: Draft) -> Case:
    (count,), start = d.shape(1), d.dice.pick(0, 3, -7, 100_000_001 if not d.is_float else 64)
    step = d.dice.pick(1, 2, -1, -3, *([0.25] if d.is_float else []))
    limit = start + math.copysign(abs(step) * count, step)
    bounds = (start, limit if d.is_float else int(limit), step)
    return d.node(*(d.given(each, d.dtype, is_constant=False) for each in bounds))
