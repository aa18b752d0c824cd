"""Readings of a Softmax and of the masks before it, which the attention passes share."""

import numpy as np
import onnx_ir as ir

from fusions.graph import Type
from fusions.rewrite import Match


def require_last_axis(m: Match, softmax: ir.Node) -> None:
    rank = len(m.shape(softmax.inputs[0]))
    axis = m.site(softmax).axis(-1 if m.workspace.opset >= 13 else 1, rank)
    m.require(axis == rank - 1, "the Softmax is not over the last axis")


def lowest(dtype: Type) -> float:
    return float(np.finfo(dtype.numpy()).min)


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
