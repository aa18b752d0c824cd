"""Indexing by a grid that only counts through a box."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Shape, Unknowable
from fusions.analysis.operators import RESHAPES
from fusions.analysis.positions import Indices, coordinates, split_off
from fusions.analysis.views import view_chain
from fusions.graph import Type, array, attribute, constant
from fusions.rewrite import Match, Replacement, any_op, lowering, op, var
from fusions.rewrite.lengths import size, sizes
from fusions.rewrite.reshaping import reshape

table, index = var(), var()


class Span(NamedTuple):
    """The elements that a box takes of one axis."""

    start: Dim
    length: Dim


@lowering(any_op("ScatterND"))
def grid_indexing_removal(m: Match) -> Replacement:
    """Exporters write `x[a:b] = y` and some masks with a grid of indices that is built in every
    run; this pass uses Concat, Where or a plain view instead."""
    data, grid, updates = map(m.input, range(3))
    if attribute(m.root, "reduction", "none") != "none":
        return None
    box, shape = (
        m.need(_box(m, grid, data), "its indices do not count through a box"),
        m.shape(data),
    )
    box += [Span(0, length) for length in shape[len(box) :]]
    partial = [axis for axis, span in enumerate(box) if span != (0, shape[axis])]
    if len(partial) > 1:
        return _filled(m, data, box, partial, updates)
    new = reshape(m, updates, [span.length for span in box])
    return m.vouch(_spliced(m, data, new, partial[0], box[partial[0]]), shape) if partial else new


@grid_indexing_removal.rule(any_op("GatherND"))
def _gathered(m: Match) -> Replacement:
    box = None if attribute(m.root, "batch_dims") else _box(m, m.input(1), m.input())
    return None if box is None else _taken(m, m.input(), box)


@grid_indexing_removal.rule(op.Gather(table, index, ...))
def _gathered_flat(m: Match) -> Replacement:
    """The grid holds places in a tensor that was flattened for it."""
    source, views = view_chain(m[table], RESHAPES)
    if not views or attribute(m.root, "axis", 0) or dims.product(m.shape(m[table])[1:]) != 1:
        return None
    if (found := _formula(m, m[index])) is None or found[0] != 0:
        return None
    shape = tuple(length for length in m.shape(source) if length != 1)
    strides = [dims.product(shape[axis + 1 :]) for axis in range(len(shape))]
    lengths = [length for length in m.shape(m[index]) if length != 1]
    # With all rows taken, one that ran into the next would also run out of the tensor.
    if [step for step in found[1] if step != 0] != strides or (*lengths[:-1],) != shape[:-1]:
        return None
    return _taken(m, reshape(m, source, shape), [Span(0, length) for length in lengths])


def _formula(m: Match, grid: ir.Value, *last: int) -> tuple[Dim, list[Dim]] | None:
    """Return a grid's first element and its step along each axis. `last` fixes the last axis."""
    shape = m.shape(grid)[: -1 if last else None]
    at = coordinates(len(shape))
    place = [0 if length == 1 else each for each, length in zip(at, shape)]
    try:
        return split_off(Indices(m.facts).element(grid, [*place, *last]), at)
    except Unknowable:
        return None


def _box(m: Match, grid: ir.Value, data: ir.Value) -> list[Span] | None:
    """Read a grid whose last axis holds the coordinates of a box's elements, in their order."""
    *lengths, count = m.shape(grid)
    box, used = [], []
    for coordinate, full in enumerate(m.shape(data)[: dims.number(count)]):
        if (found := _formula(m, grid, coordinate)) is None:
            return None
        start, steps = found
        axes = [axis for axis, step in enumerate(steps) if step != 0]
        if not axes and isinstance(start, int) and start < 0:
            start += full
        elif [steps[axis] for axis in axes] not in ([], [1]) or not m.sizes.at_most(0, start):
            return None
        box.append(Span(start, lengths[axes[0]] if axes else 1))
        used += axes
    return box if used == [axis for axis, length in enumerate(lengths) if length != 1] else None


def _taken(m: Match, data: ir.Value, box: list[Span]) -> ir.Value:
    for axis, (start, length) in enumerate(box):
        if (start, length) != (0, m.shape(data)[axis]):
            data = m.op.Gather(data, _counting(m, start, length), axis=axis)
    return reshape(m, data, m.shape(m.output))


def _counting(m: Match, start: Dim, length: Dim) -> ir.Value:
    ends = (size(m, each, Type.INT32) for each in (start, start + length))
    return m.vouch(m.op.Range(*ends, 1), (length,))


def _spliced(m: Match, data: ir.Value, new: ir.Value, axis: int, span: Span) -> ir.Value:
    def kept(start: Dim, end: Dim) -> list[ir.Value]:
        bounds = sizes(m, [start]), sizes(m, [end])
        return [] if start == end else [m.op.Slice(data, *bounds, [axis])]

    end, full = span.start + span.length, m.shape(data)[axis]
    return m.op.Concat(*kept(0, span.start), new, *kept(end, full), axis=axis)


def _filled(
    m: Match, data: ir.Value, box: list[Span], partial: list[int], updates: ir.Value
) -> ir.Value:
    fill, shape = view_chain(updates, (*RESHAPES, "Expand"))[0], m.shape(data)
    if (node := m.take(fill, "ConstantOfShape")) is not None:
        given = attribute(node, "value")
        fill = m.constant(0.0, Type.FLOAT) if given is None else m.constant(given.numpy())
    numbers = np.unique(np.asarray(array(fill))) if constant(fill) else np.zeros(0)
    m.require(len(numbers) == 1, "it writes a tensor into parts of several axes")
    result = m.constant(np.asarray(numbers[0]))
    for axis in partial:
        result = m.op.Where(_inside(m, box[axis], shape[axis:]), result, data)
    return result


def _inside(m: Match, span: Span, shape: Shape) -> ir.Value:
    """Return which places along the first axis of `shape` lie in a span."""

    def from_(place: Dim) -> ir.Value:
        return reshape(m, _counting(m, -place, shape[0]), (shape[0], *[1] * len(shape[1:])))

    end = span.start + span.length
    if span.start == 0:
        return m.op.Less(from_(end), 0)
    has_begun = m.op.Greater(from_(span.start), -1)
    return has_begun if end == shape[0] else m.op.And(has_begun, m.op.Less(from_(end), 0))
