"""Readings of operands that several passes share."""

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.dims import Unknowable
from fusions.analysis.fact import Site
from fusions.graph import FLOATS, FP16_MAX, Array, Type, array, constant, scalar
from fusions.rewrite import Match
from fusions.rewrite.reshaping import reshape
from fusions.weights import Tensor

_LEAVES_RANGE = "a folded constant would leave the range of its type"


def along(m: Match, operand: ir.Value, of: ir.Value, axis: int) -> Array:
    """Read a constant that varies only along one axis of `of`, as a vector of that length."""
    shape = m.shape(of)
    length = m.fixed(shape[axis] if shape else None, "number of channels")
    tensor = m.weight(operand)
    padded = (1,) * (len(shape) - len(tensor.shape)) + weights.dims(tensor)
    only_there = len(padded) == len(shape) and padded[axis] == tensor.size
    m.require(
        only_there and tensor.size in (1, length) and np.isfinite(tensor.numpy()).all(),
        f"{operand.name!r} is not one finite number for each channel",
    )
    return np.broadcast_to(tensor.numpy().ravel(), length)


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


def scaled(m: Match, tensor: Tensor, factor: Array, *, afterwards: bool) -> ir.Value:
    """Fold into a weight a factor that the model applies to its product `afterwards`, or before."""
    size = np.abs(factor, dtype=np.float64)
    moderate = size.max(initial=0) < 1e8 and size[size != 0].min(initial=1) > 1e-16
    m.require(moderate, "the factor is too far from 1")
    if tensor.dtype not in FLOATS - {Type.BFLOAT16}:
        raise Unknowable
    if tensor.dtype == Type.FLOAT16:
        # Sums are formed in fp16 too, and the terms of one may cancel.
        m.require(not afterwards or size.max() <= 1, "the scaled sums might overflow in fp16")
        small = tensor.nbytes <= weights.WHOLE_BYTES // 8
        m.require(small, "the fp16 weight is too large to check for underflow")
        m.require(_keeps_precision(tensor.numpy(), factor), _LEAVES_RANGE)
    return m.constant(weights.scaled(tensor, factor))


def _keeps_precision(weight: Array, factor: Array) -> bool:
    """A few tiny elements of each input and each output channel may lose digits. Those digits are
    below the rounding of the others."""
    lost = _loses_digits(weight.astype(np.float32) * factor.astype(np.float32), weight)
    for axis in range(min(weight.ndim, 2)):
        others = tuple(each for each in range(weight.ndim) if each != axis)
        if (8 * lost.sum(others) > np.count_nonzero(weight, others)).any():
            return False
    return bool(np.abs(weight).max(initial=0) * np.abs(factor).max() <= FP16_MAX)


def _loses_digits(exact: Array, before: Array) -> Array:
    """Find the numbers that fp16 rounds more coarsely than usual, and than it did before."""
    with np.errstate(over="ignore"):
        error = np.abs(exact.astype(np.float16).astype(exact.dtype) - exact)
    lost: Array = (error > np.abs(exact) * 2**-10) & (np.abs(exact) != np.abs(before))
    return lost


def rounded(m: Match, content: Array, dtype: Type, *, beside: float = 0) -> ir.Value:
    """Make a constant of computed numbers. Those far below `beside` may lose digits."""
    with np.errstate(over="ignore"):
        result = content.astype(dtype.numpy())
    faithful = np.isfinite(result).all()
    if dtype == Type.FLOAT16 and beside < np.finfo(np.float16).tiny:
        faithful &= not _loses_digits(content.astype(np.float64), np.zeros(())).any()
    m.require(faithful, _LEAVES_RANGE)
    return m.constant(result)


def pads_with_zeros(pad: Site) -> bool:
    given = pad.operand("constant_value")
    fill = pad.attribute("value", 0) if given is None else scalar(given)
    return bool(fill == 0 and pad.attribute("mode", "constant") == "constant")


def largest(content: Array) -> float:
    return float(np.abs(content).max(initial=0))


def is_constant(value: ir.Value | None) -> bool:
    return constant(value) is not None
