"""What several repairs are built of."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fusions.analysis.fact import Site
from fusions.analysis.sizes import LONGEST
from fusions.rewrite import Match

Outputs = Sequence[ir.Value] | ir.Value | None
"""What stands for a node's outputs. None if a way does not suit the node."""

Ends = Mapping[int, tuple[int, int]]
"""For some axes, a number of elements at the start and one at the end."""


def padded(m: Match, value: ir.Value, ends: Ends, fill: float = 0) -> ir.Value:
    rank = len(m.shape(value))
    pads = [ends.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)]
    if not any(pads):
        return value
    filling = {"constant_value": fill} if m.opset >= 11 else {"value": float(fill)}
    return m.op.Pad(value, pads=pads, **(filling if fill else {}))


def cropped(m: Match, value: ir.Value, ends: Ends) -> ir.Value:
    if not (axes := sorted(axis for axis in ends if any(ends[axis]))):
        return value
    starts, stops = zip(*((ends[axis][0], -ends[axis][1] or LONGEST) for axis in axes))
    return m.op.Slice(value, starts=starts, ends=stops, axes=axes)


def refitted(m: Match, value: ir.Value, ends: Ends) -> ir.Value:
    """Pad with zeros where a number is positive, and crop where it is negative."""
    more = {axis: (max(a, 0), max(b, 0)) for axis, (a, b) in ends.items()}
    less = {axis: (max(-a, 0), max(-b, 0)) for axis, (a, b) in ends.items()}
    return cropped(m, padded(m, value, more), less)


def first(node: Site) -> ir.Value:
    return node.value(node.signature.input(0)[0])
