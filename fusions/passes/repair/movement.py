"""Other forms of the operators that only move elements."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.analysis.shapes import slice_bounds
from fusions.analysis.sizes import LONGEST
from fusions.graph import operands
from fusions.passes.repair.pieces import Ends, Outputs, first, refitted
from fusions.rewrite import Match
from fusions.rewrite.lengths import size, sizes

_AT_ONCE = 7
"""With the whole, that makes the eight tensors that every device can bind."""


def ordered_slice(m: Match, node: Site) -> Outputs:
    rank = len(node.shape())
    count = node.fixed("starts", 0) if node.has("starts") else len(node.attribute("starts"))
    axes = node.axes(rank) or list(range(count))
    order, dtype = np.argsort(axes), node.dtype("starts") if node.has("starts") else None

    def sorted_(name: str) -> ir.Value | list[int] | None:
        if (given := node.operand(name)) is None:
            numbers = node.attribute(name)
            return [min(max(numbers[at], -LONGEST), LONGEST) for at in order] if numbers else None
        return given if axes == sorted(axes) else m.op.Gather(given, order)

    bounds = {name: sorted_(name) for name in ("starts", "ends", "steps")}
    listed = m.constant(sorted(axes), dtype) if dtype else sorted(axes)
    return m.op.Slice(first(node), axes=listed, **bounds)


def gathered_slice(m: Match, node: Site) -> Outputs:
    """The CPU slices the indices, since it alone takes int64."""
    result, rank = first(node), len(node.shape())
    spans = slice_bounds(node)
    for at, axis in enumerate(node.axes(rank) or range(node.fixed("starts", 0))):
        if span := dims.static(spans[axis]):
            result = m.op.Gather(result, span[0] + np.arange(span[1]) * span[2], axis=axis)
            continue
        start, end, step = (m.op.Gather(node.value(k), [at]) for k in ("starts", "ends", "steps"))
        only = m.constant([0], node.dtype("starts"))
        taken = m.op.Slice(m.op.Range(0, size(m, node.length(0, axis)), 1), start, end, only, step)
        result = m.op.Gather(result, taken, axis=axis)
    return result


def padded_everywhere(m: Match, node: Site) -> Outputs:
    rank, pads = len(node.shape()), node.items("pads")
    axes, every = node.axes(rank) or [], list[Dim]([0] * 2 * rank)
    for at, axis in enumerate(axes):
        every[axis], every[rank + axis] = pads[at], pads[len(axes) + at]
    return m.copy(node.node, pads=sizes(m, every), axes=None)


def _cropped_and_ends(m: Match, node: Site) -> tuple[ir.Value, Ends]:
    """Apply only the negative amounts of a Pad."""
    rank = len(node.shape())
    pads, axes = node.numbers("pads") or (), node.axes(rank) or range(rank)
    ends = {axis: (pads[at], pads[at + len(axes)]) for at, axis in enumerate(axes)}
    less = {axis: (min(a, 0), min(b, 0)) for axis, (a, b) in ends.items()}
    return refitted(m, first(node), less), ends


def separate_cropping(m: Match, node: Site) -> Outputs:
    pads = [max(each, 0) for each in node.numbers("pads") or ()]
    return m.copy(node.node, _cropped_and_ends(m, node)[0], pads=pads)


def gathered_pad(m: Match, node: Site) -> Outputs:
    if (mode := node.attribute("mode", "constant")) == "constant":
        return separate_cropping(m, node)
    result, ends = _cropped_and_ends(m, node)
    for axis, (before, after) in ends.items():
        if before > 0 or after > 0:
            indices = np.arange(m.fixed(m.shape(result)[axis], "padded length"))
            taken = np.pad(indices, (max(before, 0), max(after, 0)), mode)
            result = m.op.Gather(result, taken, axis=axis)
    return m.alias(result)


def split_with_sizes(m: Match, node: Site) -> Outputs:
    return m.copy_all(node.node, split=_as_argument(m, _lengths(m, node)), num_outputs=None)


def _as_argument(m: Match, lengths: list[Dim]) -> ir.Value | list[int]:
    return sizes(m, lengths) if m.opset >= 13 else [dims.number(each) for each in lengths]


def _lengths(m: Match, node: Site) -> list[Dim]:
    axis = node.axis(0, len(node.shape()))
    return [m.shape(value)[axis] for value in node.node.outputs]


def split_in_stages(m: Match, node: Site) -> Outputs:
    def split(whole: ir.Value, lengths: list[Dim]) -> list[ir.Value]:
        if len(lengths) == 1:
            return [whole]
        each = -(-len(lengths) // _AT_ONCE)
        groups = [lengths[at : at + each] for at in range(0, len(lengths), each)]
        given = _as_argument(m, [sum(group) for group in groups])
        parts = m.emit(
            "Split", whole, outputs=len(groups), axis=node.attribute("axis"), split=given
        )
        return [piece for part, group in zip(parts, groups) for piece in split(part, group)]

    return split(first(node), _lengths(m, node))


def concat_in_stages(m: Match, node: Site) -> Outputs:
    parts = operands(node.node)
    while len(parts) > 1:
        groups = [parts[at : at + _AT_ONCE] for at in range(0, len(parts), _AT_ONCE)]
        parts = [m.op.Concat(*g, axis=node.attribute("axis")) if g[1:] else g[0] for g in groups]
    return parts
