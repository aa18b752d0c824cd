"""Prove that a table of cosines or sines holds each of its numbers twice, as rotation needs."""

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.operators import RESHAPES, UNARY
from fusions.analysis.shapes import slice_bounds
from fusions.analysis.views import permutation
from fusions.graph import Array, array, attribute, constant, kind, operands, scalar
from fusions.rewrite import Match


def is_doubled(m: Match, table: ir.Value, *, interleaved: bool) -> bool:
    """Return whether the last axis is [a, b, a, b], or, if `interleaved`, [a, a, b, b]."""
    for _ in range(24):
        if (tensor := constant(table)) is not None:
            return tensor.nbytes <= weights.WHOLE_BYTES and _halves_agree(tensor.numpy(), interleaved)
        node = table.producer()
        if node is None or not node.inputs:
            return False
        if _doubles(m, node, interleaved):
            return True
        source = next((each for each in operands(node) if scalar(each) is None), None)
        if source is None or not _keeps_last_axis(m, node, source):
            return False
        table = source
    return False


def _halves_agree(block: Array, interleaved: bool) -> bool:
    first, second = (block[..., ::2], block[..., 1::2]) if interleaved else np.split(block, 2, -1)
    return np.array_equal(first, second)


def _doubles(m: Match, node: ir.Node, interleaved: bool) -> bool:
    name, inputs, shape = kind(node), operands(node), m.shape(node.outputs[0])
    last = (-1, len(shape) - 1)
    if name == "Gather" and attribute(node, "axis", 0) == len(m.shape(inputs[0])) - 1:
        indices = array(inputs[1])
        return indices is not None and indices.ndim == 1 and _halves_agree(indices, interleaved)
    if name in RESHAPES:  # Pairs along one of the last two axes, which are then flattened.
        inner, before = inputs[0].producer(), m.shape(inputs[0])
        axis = -1 if interleaved else -2
        if inner is None or len(before) < 2 or before[axis] != 2 or before[-2] * before[-1] != shape[-1]:
            return False
        if kind(inner) == "Concat":
            return len(set(inner.inputs)) == 1 and m.shape(inner.inputs[0])[axis] == 1
        return kind(inner) in ("Expand", "Tile") and m.shape(inner.inputs[0])[axis:][:1] == (1,)
    if interleaved:
        return False
    if name == "Concat":
        return len(inputs) == 2 and inputs[0] is inputs[1] and attribute(node, "axis") in last
    return name == "Tile" and m.shape(inputs[0])[-1] * 2 == shape[-1]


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
