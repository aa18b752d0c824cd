"""Values that are another value's elements, rearranged or in part."""

import functools
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Shape, Unknowable
from fusions.analysis.facts import Facts
from fusions.analysis.layout import Layout
from fusions.analysis.operators import VIEWS
from fusions.analysis.shapes import slice_bounds
from fusions.graph import attribute, operands, producer

_LONGEST_CHAIN = 10


def view_chain(value: ir.Value, kinds: tuple[str, ...] = VIEWS) -> tuple[ir.Value, list[ir.Node]]:
    """Return the value behind some reshapes and transposes, and those in the order they run."""
    chain: list[ir.Node] = []
    while len(chain) < _LONGEST_CHAIN and (node := producer(value, *kinds)):
        chain.insert(0, node)
        value = operands(node)[0]
    return value, chain


def count_transposes(chain: list[ir.Node]) -> int:
    return sum(node.op_type == "Transpose" for node in chain)


def permutation(node: ir.Node, facts: Facts) -> list[int]:
    """Return a Transpose's `perm`, which defaults to the reversal of all axes."""
    perm, shape = attribute(node, "perm"), facts[node.inputs[0]].shape
    if perm is None and shape is not None:
        return list(range(len(shape)))[::-1]
    if perm is None or sorted(perm) != list(range(len(perm if shape is None else shape))):
        raise Unknowable
    return list(perm)


def layout_of(chain: list[ir.Node], facts: Facts) -> Layout | None:
    """Return the effect of a chain, if it is one transposition of the source's factors."""
    source = facts[chain[0].inputs[0]].shape
    if source is None or 0 in source:
        return None
    moves = [
        (facts[node.inputs[0]].shape, tuple(permutation(node, facts)))
        for node in chain
        if node.op_type == "Transpose"
    ]
    return _layout(source, *moves)


@functools.lru_cache(maxsize=1024)  # The layers of a model have the same chains.
def _layout(source: Shape, *moves: tuple[Shape | None, tuple[int, ...]]) -> Layout | None:
    layout: Layout | None = Layout.of(source)
    for shape, perm in moves:
        layout = None if layout is None or shape is None else layout.transposed(shape, perm)
    return layout and layout.merged()


class Part(NamedTuple):
    """The elements `source[start : start + length * step : step]` along one axis."""

    node: ir.Node
    source: ir.Value
    axis: int
    start: int
    length: int
    step: int = 1


def part_of(value: ir.Value, facts: Facts) -> Part | None:
    """Read an output of Slice, of Split, or of Gather with one constant index."""
    node = producer(value, "Slice", "Split", "Gather")
    site = None if node is None else facts.site(node)
    if node is None or site is None:
        return None
    try:
        shape, source = site.shape(), operands(node)[0]
        if node.op_type == "Slice":
            spans = {k: v for k, v in slice_bounds(site).items() if v != (0, shape[k], 1)}
            if len(spans) != 1:
                return None
            ((axis, found),) = spans.items()
            span = dims.static(found)
        elif node.op_type == "Split":
            axis = site.axis(0, len(shape))
            lengths = [(facts[each].shape or shape)[axis] for each in node.outputs]
            index = value.index() or 0
            span = (
                dims.static((sum(lengths[:index]), lengths[index])) if facts[value].shape else None
            )
        else:
            axis = site.axis(0, len(shape))
            first, *more = site.items(1) or (None,)
            if more or not isinstance(first, int):
                return None
            span = dims.static((first + shape[axis] if first < 0 else first, 1))
    except Unknowable:
        return None
    return Part(node, source, axis, *span) if span else None
