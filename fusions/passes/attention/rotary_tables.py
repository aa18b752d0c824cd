"""Prove that a table of cosines or sines holds each of its numbers twice, as rotation needs."""

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.dims import Dim
from fusions.analysis.operators import RESHAPES, SELECTIONS, UNARY
from fusions.analysis.shapes import slice_bounds
from fusions.analysis.terms import Term, along_last_axis
from fusions.analysis.views import permutation
from fusions.graph import attribute, constant, kind, operands, producer, scalar
from fusions.rewrite import Match
from fusions.rewrite.reshaping import reshape

_MOST_STEPS = 24


def members(width: int, *, interleaved: bool) -> tuple[slice, slice]:
    """Return where in a row the first members of the pairs lie, and where the second."""
    if interleaved:
        return slice(0, width, 2), slice(1, width, 2)
    return slice(width // 2), slice(width // 2, width)


def halved(m: Match, table: ir.Value, width: int, *, interleaved: bool) -> ir.Value:
    """Return [a, b] for a last axis that is [a, b, a, b], or, if `interleaved`, [a, a, b, b]."""
    origin, steps = table, list[tuple[ir.Node, ir.Value]]()
    while len(steps) < _MOST_STEPS and (source := _behind(m, origin, interleaved)) is not None:
        steps.insert(0, source)
        _, origin = source
    if not _is_doubled(m, origin, interleaved):
        (row,) = along_last_axis(m.facts, width, origin)
        one, other = members(width, interleaved=interleaved)
        m.require(row[one] == row[other], "the two members of a pair may turn by different angles")
        if (half := _earlier_half(m, origin, row[one])) is not None and not steps:
            return half
    elif (join := producer(origin, "Concat")) and all(
        kind(node) in (*UNARY, *RESHAPES, "Mul") for node, _ in steps
    ):
        return _recomputed(m, operands(join)[0], steps)
    end, step = (width, [2]) if interleaved else (width // 2, None)
    return m.op.Slice(table, starts=[0], ends=[end], axes=[-1], steps=step)


def _earlier_half(m: Match, table: ir.Value, half: list[Dim | Term]) -> ir.Value | None:
    """Find the value of which a table was made by repeating each number."""
    shape, value = (*m.shape(table)[:-1], len(half)), table
    for _ in range(_MOST_STEPS):
        if (node := producer(value, *SELECTIONS, "GatherND")) is None:
            break
        if m.shape(value := operands(node)[0]) == shape:
            return value if along_last_axis(m.facts, len(half), value) == [half] else None
    return None


def _behind(m: Match, value: ir.Value, interleaved: bool) -> tuple[ir.Node, ir.Value] | None:
    """Return a value's node and its operand, if it treats all places of the last axis alike."""
    node = value.producer()
    if node is None or _doubles(node, interleaved, len(m.shape(value))):
        return None
    source = next((each for each in operands(node) if scalar(each) is None), None)
    return (node, source) if source is not None and _keeps_last_axis(m, node, source) else None


def _is_doubled(m: Match, value: ir.Value, interleaved: bool) -> bool:
    if (node := value.producer()) is not None:
        return _doubles(node, interleaved, len(m.shape(value)))
    tensor = constant(value)
    if tensor is None or tensor.nbytes > weights.WHOLE_BYTES:
        return False
    one, other = members(weights.dims(tensor)[-1], interleaved=interleaved)
    return np.array_equal(tensor.numpy()[..., one], tensor.numpy()[..., other])


def _recomputed(m: Match, half: ir.Value, steps: list[tuple[ir.Node, ir.Value]]) -> ir.Value:
    """Repeat on one half what the model does to both."""
    for node, source in steps:
        if kind(node) in RESHAPES:
            half = reshape(m, half, (*m.shape(node.outputs[0])[:-1], m.shape(half)[-1]))
        else:
            half = m.copy(node, *(half if each is source else each for each in node.inputs))
    return half


def _doubles(node: ir.Node, interleaved: bool, rank: int) -> bool:
    """Recognize the usual spelling, without following each element."""
    is_twice = kind(node) == "Concat" and len(node.inputs) == 2 and len(set(node.inputs)) == 1
    return is_twice and not interleaved and attribute(node, "axis") in (-1, rank - 1)


def _keeps_last_axis(m: Match, node: ir.Node, source: ir.Value) -> bool:
    name, before, after = kind(node), m.shape(source), m.shape(node.outputs[0])
    if not before or before[-1] != after[-1]:
        return False
    last = len(before) - 1
    if name in ("Mul", "Div"):
        return sum(scalar(each) is None for each in node.inputs) == 1
    if name == "Transpose":
        return permutation(node, m.facts)[-1] == last
    if name == "Slice":
        return slice_bounds(m.site(node)).get(last, (0, after[-1], 1)) == (0, after[-1], 1)
    if name == "Gather":
        return source is node.inputs[0] and m.site(node).axis(0, len(before)) != last
    return name in (*UNARY, *RESHAPES, "Expand", "Tile")
