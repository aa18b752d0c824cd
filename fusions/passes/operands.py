"""Readings of operands that several passes share."""

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.graph import FLOATS, Array, Type, array, constant, uses
from fusions.rewrite import Match
from fusions.rewrite.reshaping import reshape
from fusions.weights import Tensor


def along(m: Match, operand: ir.Value, of: ir.Value, axis: int) -> Array:
    """Read a constant that varies only along one axis of `of`, as a vector of that length."""
    shape = m.shape(of)
    content = m.need(array(operand), f"{operand.name!r} is not a constant")
    length = m.fixed(shape[axis] if shape else None, "number of channels")
    padded = (1,) * (len(shape) - content.ndim) + content.shape
    fits = len(padded) == len(shape) and padded[axis] == content.size in (1, length)
    reason = f"{operand.name!r} is not one finite number for each channel"
    m.require(fits and np.isfinite(content).all(), reason)
    return np.broadcast_to(content.ravel(), length)


def is_row(m: Match, operand: ir.Value, of: ir.Value) -> bool:
    """Return whether an operand has exactly one element for each along the last axis of `of`."""
    row, shape = m.fact(operand).shape, m.fact(of).shape
    if not row or not shape or len(row) > len(shape):
        return False
    return row[-1] == shape[-1] and all(dim == 1 for dim in row[:-1])


def row(m: Match, operand: ir.Value, of: ir.Value) -> ir.Value:
    """Return an operand as the vector that a fused kernel wants for its bias or its scale."""
    m.require(is_row(m, operand, of), f"{operand.name!r} is not a vector along the last axis")
    if len(m.shape(operand)) > 1 and (content := array(operand)) is not None:
        return m.constant(content.ravel())
    return reshape(m, operand, m.shape(operand)[-1:])


def own_weight(m: Match, value: ir.Value | None) -> Tensor:
    """Return a weight of which a changed copy would replace it, rather than join it.

    Readers in other graphs do not count: each branch of a merged model gets the same copy.
    """
    tensor = m.weight(value)
    assert value is not None
    if tensor.nbytes > 1 << 16:
        others = (reader for reader, _ in uses(value) if reader not in m.nodes)
        shared = any(reader.graph is m.graph for reader in others)
        m.require(not shared, f"{value.name!r} is shared, and would have to be stored twice")
    return tensor


def scaled(m: Match, tensor: Tensor, factor: Array) -> ir.Value:
    """Multiply a weight, unless that would lose range or precision."""
    m.require(tensor.dtype in FLOATS - {Type.BFLOAT16}, "the weight is not a float")
    m.require(np.abs(factor).max(initial=0) < 1e8, "the factor is too large to fold")
    m.require(np.abs(factor[factor != 0]).min(initial=1) > 1e-16, "the factor is too small to fold")
    product = weights.scaled(tensor, factor)
    if tensor.dtype == Type.FLOAT16:
        m.require(
            tensor.nbytes <= weights.WHOLE_BYTES // 4, "the fp16 weight is too large to check"
        )
        exact = tensor.numpy().astype(np.float32) * factor.astype(np.float32)
        padded = (1,) * (exact.ndim - factor.ndim) + factor.shape
        others = tuple(axis for axis, length in enumerate(padded) if length == 1)
        largest = np.abs(exact).max(others, initial=0)
        safe = (largest <= np.finfo(np.float16).max) & ((largest >= 2**-9) | (largest == 0))
        m.require(safe.all(), "the scaled weight would leave the range of fp16")
    return m.constant(product)


def finite(m: Match, content: Array, dtype: Type) -> ir.Value:
    with np.errstate(over="ignore"):
        rounded = content.astype(dtype.numpy())
    m.require(np.isfinite(rounded).all(), "a folded constant would overflow")
    return m.constant(rounded)


def is_constant(value: ir.Value | None) -> bool:
    return constant(value) is not None
