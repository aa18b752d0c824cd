"""Readings of a Softmax and of the masks before it, which the attention passes share."""

import numpy as np
import onnx_ir as ir

from fusions.analysis.axes import reduced_axes, softmax_axis
from fusions.analysis.dims import Dim
from fusions.graph import Type, operands, producer
from fusions.providers.hazard import SOFTMAX_FLOOR
from fusions.rewrite import Match
from fusions.rewrite.lengths import size


def require_last_axis(m: Match, softmax: ir.Node) -> None:
    rank = len(m.shape(softmax.inputs[0]))
    m.require(softmax_axis(m.site(softmax)) == rank - 1, "the Softmax is not over the last axis")


def unshifted(m: Match, scores: ir.Value) -> ir.Value:
    """Look behind the subtraction of each row's greatest number, which a Softmax does not see."""
    shift = producer(scores, "Sub")
    top = shift and producer(shift.inputs[1], "ReduceMax")
    if shift is None or top is None or top.inputs[0] is not shift.inputs[0]:
        return scores
    site = m.site(top)
    if reduced_axes(site) != [len(site.shape()) - 1] or not site.attribute("keepdims", 1):
        return scores
    m.include(shift, top)
    return operands(shift)[0]


def lowest(dtype: Type) -> float:
    return float(np.finfo(dtype.numpy()).min)


def hiding(dtype: Type) -> float:
    """Return the lowest number that every Softmax kernel takes for one."""
    return max(lowest(dtype), SOFTMAX_FLOOR)


def causal_bias(
    m: Match,
    past: Dim,
    queries: Dim,
    keys: Dim,
    dtype: Type,
    hidden: float,
    other: ir.Value | None = None,
) -> ir.Value:
    """Build a bias that hides the keys after each query, and is `other` or 0 elsewhere."""
    rows = m.op.Unsqueeze(m.op.Range(size(m, past), size(m, past + queries), 1), axes=[0, 1, 3])
    future = m.op.Greater(m.op.Range(0, size(m, keys), 1), rows)
    return m.op.Where(future, hidden, other or m.constant(0.0, dtype))


def without_dead_rows(m: Match, mask: ir.Value, dead: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return a mask under which Softmax gives no NaN, and the factor that then zeroes the rows.

    `dead` is 1.0 for each row that must come out as zeros, and 0.0 for the others.
    """
    return m.op.Where(m.cast(dead, Type.BOOL), 0.0, mask), m.op.Sub(1.0, dead)


def by_row(m: Match, reduction: str, condition: ir.Value, dtype: Type) -> ir.Value:
    """Return 1.0 for each row in which a condition holds throughout (ReduceMin) or anywhere."""
    (reduced,) = m.emit(reduction, m.cast(condition, dtype), axes=[-1], keepdims=1)
    if m.sizes.positive(m.shape(condition)[-1]):
        return reduced
    # A row of no elements reduces to an infinity.
    return m.op.Min(reduced, 1.0) if reduction == "ReduceMin" else m.op.Relu(reduced)
