from itertools import islice

import onnx_ir as ir

from fusions.analysis.operators import ATTENTION, RESHAPES, VIEWS
from fusions.analysis.shapes import slice_bounds
from fusions.analysis.views import Part, part_of, permutation
from fusions.graph import FLOATS, attribute, constant, kind, operands, producer, sole_reader, uses
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, reshaping, var

_MOST_READERS = 64

x = var()
inner = op.Slice(x, ...)
moved, joined = op.Transpose(x, ...), any_op("Concat")


@cleanup(any_op("Slice", "Gather"))
def slice_merging(m: Match) -> Replacement:
    """Turns several Slices that cut a tensor into pieces into one Split, and merges a Slice of a
    Slice or a Concat of Concats."""
    source = m.input()
    if len(uses(source)) < 2 or constant(source) or m.fact(source).dtype not in FLOATS:
        return None
    if (own := part_of(m.output, m.facts)) is None:
        return None
    parts: dict[int, Part] = {own.start: own}
    for reader, index in islice(uses(source), _MOST_READERS):
        if index == 0 and kind(reader) == kind(m.root) and reader.graph is m.graph:
            part = part_of(reader.outputs[0], m.facts)
            if part is not None and part.axis == own.axis:
                parts.setdefault(part.start, part)
    tiles = [parts[start] for start in sorted(parts)]
    ends = [tile.start + tile.length for tile in tiles]
    if [0, *ends] != [*sorted(parts), m.shape(source)[own.axis]] or len(tiles) < 2:
        return None
    m.require(all(tile.step == 1 and tile.length for tile in tiles), "a slice has a step")
    m.include(*(tile.node for tile in tiles))
    lengths = [tile.length for tile in tiles]
    pieces = m.emit("Split", source, outputs=len(tiles), axis=own.axis, split=lengths)
    olds = [tile.node.outputs[0] for tile in tiles]
    return {old: reshaping.reshape(m, new, m.shape(old)) for old, new in zip(olds, pieces)}


@slice_merging.rule(op.Slice(inner, ...))
def _nested_slices(m: Match) -> Replacement:
    only_sliced = all(kind(reader) == "Slice" and not at for reader, at in uses(m[inner]))
    m.require(only_sliced and not m[inner].is_graph_output(), "the inner slice is shared")
    spans = {}
    for node in (m.node(inner), m.root):
        site = m.site(node)
        axes = list(slice_bounds(site))
        columns = [site.numbers(name) or [1] * len(axes) for name in ("starts", "ends", "steps")]
        for axis, *span in zip(axes, *columns):
            m.require(axis not in spans, "both slice one axis")
            spans[axis] = span
    spans = dict(sorted(spans.items()))
    starts, ends, steps = zip(*spans.values())
    stepped = steps if set(steps) != {1} else None
    return m.op.Slice(m[x], starts=starts, ends=ends, axes=list(spans), steps=stepped)


@slice_merging.rule(any_op("Concat"))
def _nested_concats(m: Match) -> Replacement:
    inputs: list[ir.Value] = []
    for value in operands(m.root):
        node = producer(value, "Concat")
        if node and sole_reader(value) and attribute(node, "axis") == attribute(m.root, "axis"):
            m.include(node)
            inputs += operands(node)
        else:
            inputs.append(value)
    if len(m.nodes) == 1 or m.output.is_graph_output():
        return None
    return m.op.Concat(*inputs, axis=attribute(m.root, "axis"))


@slice_merging.rule(op.Slice(joined, ...) | op.Gather(joined, ...) | op.Split(joined, ...))
def _parts_of_a_concat(m: Match) -> Replacement:
    whole = m.shape(m[joined])
    axis, start = m.site(m.node(joined)).axis(None, len(whole)), 0
    pieces = {}
    for value in operands(m.node(joined)):
        if not isinstance(length := m.shape(value)[axis], int):
            return None
        if m.shape(value) == (*whole[:axis], length, *whole[axis + 1 :]):
            pieces[axis, start, length, 1] = value
        start += length
    found = {old: pieces.get(part[2:]) for old in m.root.outputs if (part := part_of(old, m.facts))}
    if len(found) < len(m.root.outputs) or None in found.values():
        return None
    return {old: reshaping.reshape(m, new, m.shape(old)) for old, new in found.items() if new}


@slice_merging.rule(op.Split(moved, ...))
def _split_before_transposing(m: Match) -> Replacement:
    """Where every part is transposed again, split first, so that the transposes meet."""
    if not (sole_reader(m[moved]) and all(map(_is_transposed_next, m.root.outputs))):
        return None
    perm = permutation(m.node(moved), m.facts)
    parts = m.copy_all(m.root, m[x], axis=perm[m.site().axis(0, len(perm))])
    return {old: m.op.Transpose(new, perm=perm) for old, new in zip(m.root.outputs, parts)}


def _is_transposed_next(value: ir.Value) -> bool:
    while (reader := sole_reader(value)) is not None and kind(reader) in RESHAPES:
        value = reader.outputs[0]
    return reader is not None and kind(reader) in (*VIEWS, ATTENTION)
