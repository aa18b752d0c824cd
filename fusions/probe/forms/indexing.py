"""Operators that move elements to places which a tensor names."""

import math

import numpy as np

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft, Lengths, Operand
from fusions.probe.forms.table import form


def _indices(d: Draft, shape: Lengths, length: int, dtype: Type | None = None) -> Operand:
    low = -length if d.opset >= 11 and d.dice.chance(0.4) else 0
    return d.integers(shape, low, length - 1, dtype or d.dice.pick(Type.INT64, Type.INT32))


@form("Gather", variety=3)
def _gather(d: Draft) -> Case:
    indices = d.shape(d.rank(0, 3), 40) if d.dice.chance() else None
    shape = d.shape(d.rank(1, 4), 1000)
    indices = [d.length(3) for _ in range(d.rank(0, 2))] if indices is None else indices
    axis = d.axis(len(shape))
    return d.node(d.data(shape), _indices(d, indices, shape[axis]), axis=axis)


def _within(d: Draft, shape: Lengths) -> list[int]:
    return [d.length(length) if length and d.dice.chance(0.3) else length for length in shape]


@form("GatherElements", variety=2)
def _gather_elements(d: Draft) -> Case:
    shape = d.shape(d.rank(1), 2000)
    axis, chosen = d.axis(len(shape)), _within(d, shape)
    chosen[axis] = d.length(17)
    return d.node(d.data(shape), _indices(d, chosen, shape[axis]), axis=axis)


@form("GatherND", variety=2)
def _gather_nd(d: Draft) -> Case:
    shape = d.shape(d.rank(1), 2000)
    batch = d.dice.between(0, len(shape) - 1) if d.takes("batch_dims") and d.dice.chance() else 0
    depth = d.dice.between(1, len(shape) - batch)
    chosen = [*shape[:batch], *(d.length(5) for _ in range(d.rank(0, 2))), depth]
    indices = _indices(d, chosen, min(shape[batch : batch + depth]), Type.INT64)
    return d.node(d.data(shape), indices, batch_dims=batch or None)


def _reduction(d: Draft) -> str | None:
    if not d.takes("reduction") or not d.dice.chance():
        return None
    return d.dice.pick("add", "mul", *(["max", "min"] if d.opset >= 18 else []))


@form("ScatterElements", variety=2)
def _scatter_elements(d: Draft) -> Case:
    """Without a reduction, no place may be written twice."""
    shape = [d.length(17) for _ in range(d.rank(1, 3) - 1)]
    shape.insert(d.dice.between(0, len(shape)), d.rows(17) % 1000)
    axis, chosen, reduction = d.axis(len(shape)), _within(d, shape), _reduction(d)
    indices = _indices(d, chosen, shape[axis])
    if reduction is None:
        order = np.random.default_rng(0).random([*chosen[:axis], shape[axis], *chosen[axis:][1:]])
        places = order.argsort(axis).take(range(chosen[axis]), axis)
        indices = d.given(places - shape[axis] * d.dice.chance(0.3), indices.dtype)
    return d.node(d.data(shape), indices, d.data(chosen), axis=axis, reduction=reduction)


@form("ScatterND", variety=2)
def _scatter_nd(d: Draft) -> Case:
    shape = d.shape(d.rank(1, 5), 2000)
    depth, reduction = d.dice.between(1, len(shape)), _reduction(d)
    places = math.prod(shape[:depth])
    outer = d.dice.pick([1], [], [3], [2, 2], [9], [70])
    outer = outer if math.prod(outer) <= places or (reduction and places) else [min(places, 1)]
    flat = np.random.default_rng(0).choice(places, outer, replace=reduction is not None)
    indices = np.stack(np.unravel_index(flat, [max(n, 1) for n in shape[:depth]]), axis=-1)
    if d.dice.chance(0.3):
        indices -= shape[:depth]
    given = d.given(indices, Type.INT64, is_constant=d.dice.chance())
    return d.node(d.data(shape), given, d.data([*outer, *shape[depth:]]), reduction=reduction)


@form("GridSample", variety=2)
def _grid_sample(d: Draft) -> Case:
    modes = ("linear", "nearest", "cubic") if d.opset >= 20 else ("bilinear", "nearest", "bicubic")
    space = 3 if d.opset >= 20 and d.dice.chance(0.15) else 2
    batch = d.rows(3)
    image = d.data([batch, d.length(9), *(d.length(9) for _ in range(space))])
    grid = d.data([batch, *(d.length(9) for _ in range(space)), space], -1.3, 1.3)
    return d.node(
        image,
        grid,
        mode=d.dice.pick(None, *modes),
        padding_mode=d.dice.pick(None, "border", "reflection"),
        align_corners=d.dice.maybe(1),
    )
