"""Operators that devices lack, in terms of those that they have."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from fusions.analysis.axes import softmax_axis
from fusions.analysis.fact import register
from fusions.graph import FLOATS, Type, attribute
from fusions.rewrite import Match
from fusions.rewrite.lengths import shape_of
from fusions.rewrite.reshaping import swap_last_two

Formula = Callable[..., ir.Value]
FORMULAS: dict[str, Formula] = {}
"""A formula gets the match and the root's inputs, which may have been given a narrower type."""

_formula = partial(register, FORMULAS)


def _in_fp32(formula: Formula) -> Formula:
    """The CPU computes an fp16 operator in fp32, so no step in between overflows there."""

    def widened(m: Match, *inputs: ir.Value) -> ir.Value:
        if m.dtype(inputs[0]) != Type.FLOAT16:
            return formula(m, *inputs)
        return m.cast(formula(m, *(m.cast(each, Type.FLOAT) for each in inputs)), Type.FLOAT16)

    return widened


@_formula("Or")
def _or(m: Match, a: ir.Value, b: ir.Value) -> ir.Value:
    return m.op.Not(m.op.And(m.op.Not(a), m.op.Not(b)))


@_formula("Xor")
def _xor(m: Match, a: ir.Value, b: ir.Value) -> ir.Value:
    return m.op.Not(m.op.Equal(m.cast(a, Type.INT32), m.cast(b, Type.INT32)))


@_formula("And")
def _and(m: Match, a: ir.Value, b: ir.Value) -> ir.Value:
    return m.cast(m.op.Mul(m.cast(a, Type.INT32), m.cast(b, Type.INT32)), Type.BOOL)


@_formula("Sum")
def _sum(m: Match, *terms: ir.Value) -> ir.Value:
    return m.op.Add(*terms) if len(terms) == 2 else _long_sum(m, *terms)


@_in_fp32
def _long_sum(m: Match, *terms: ir.Value) -> ir.Value:
    return reduce(m.op.Add, terms)


@_formula("Mean")
@_in_fp32
def _mean(m: Match, *terms: ir.Value) -> ir.Value:
    return m.op.Div(reduce(m.op.Add, terms), float(len(terms)))


@_formula("Min", "Max")
def _extreme(m: Match, *inputs: ir.Value) -> ir.Value:
    m.require(all(map(m.ranges(), inputs)), "a comparison would not pass on a NaN")
    compare = m.op.Less if m.root.op_type == "Min" else m.op.Greater
    return reduce(lambda a, b: m.op.Where(compare(a, b), a, b), inputs)


@_formula("Clip")
def _clip(m: Match, x: ir.Value, *bounds: ir.Value) -> ir.Value:
    m.require(m.opset < 11 and m.dtype(x) == Type.FLOAT, "its type is the trouble")
    default = m.site().signature.default
    low, high = (attribute(m.root, name, default(name)) for name in ("min", "max"))
    return m.op.Min(m.op.Max(x, low), high)


@_formula("Neg")
def _neg(m: Match, x: ir.Value) -> ir.Value:
    return m.op.Sub(0, x)


@_formula("Abs")
def _abs(m: Match, x: ir.Value) -> ir.Value:
    return m.op.Where(m.op.Less(x, 0), m.op.Sub(0, x), x)


@_formula("Sign")
def _sign(m: Match, x: ir.Value) -> ir.Value:
    return m.op.Where(m.op.Greater(x, 0), 1, m.op.Where(m.op.Less(x, 0), -1, x))


@_formula("Mod")
def _mod(m: Match, a: ir.Value, b: ir.Value) -> ir.Value:
    ranges = m.ranges()
    plain = ranges.within(m.input(0), 0, np.inf) and ranges.within(m.input(1), 1, np.inf)
    m.require(plain and m.dtype(a) not in FLOATS, "its operands are not positive integers")
    return m.op.Sub(a, m.op.Mul(m.op.Div(a, b), b))


@_formula("Round")
def _round(m: Match, x: ir.Value) -> ir.Value:
    """Round half to even. Every step is exact, which adding one half would not be."""
    size = m.op.Abs(x)
    below = m.op.Floor(size)
    rest = m.op.Sub(size, below)
    odd = m.op.Greater(below, m.op.Mul(m.op.Floor(m.op.Mul(below, 0.5)), 2.0))
    up = m.op.Where(
        odd,
        m.cast(m.op.Not(m.op.Less(rest, 0.5)), m.dtype(x)),
        m.cast(m.op.Greater(rest, 0.5), m.dtype(x)),
    )
    rounded = m.op.Add(below, up)
    return m.op.Where(m.op.Less(x, 0.0), m.op.Neg(rounded), rounded)


@_formula("LogSoftmax")
@_in_fp32
def _log_softmax(m: Match, x: ir.Value) -> ir.Value:
    rank, modern = len(m.shape(x)), m.opset >= 13
    axis = softmax_axis(m.site())
    axes = [axis] if modern else list(range(axis, rank))
    shifted = m.op.Sub(x, m.op.ReduceMax(x, axes=axes))
    total = m.op.ReduceSum(m.op.Exp(shifted), axes=axes)
    return m.op.Sub(shifted, m.op.Log(total))


@_formula("Softsign")
def _softsign(m: Match, x: ir.Value) -> ir.Value:
    return m.op.Div(x, m.op.Add(m.op.Abs(x), 1.0))


@_formula("Selu")
@_in_fp32
def _selu(m: Match, x: ir.Value) -> ir.Value:
    default = m.site().signature.default
    alpha, gamma = (attribute(m.root, name, default(name)) for name in ("alpha", "gamma"))
    return m.op.Mul(m.op.Elu(x, alpha=alpha), gamma)


@_formula("Celu")
@_in_fp32
def _celu(m: Match, x: ir.Value) -> ir.Value:
    alpha = attribute(m.root, "alpha", 1.0)
    m.require(alpha > 0, "its alpha is not positive")
    return m.op.Mul(m.op.Elu(m.op.Div(x, alpha)), alpha)


@_formula("ConstantOfShape")
def _fill(m: Match, shape: ir.Value) -> ir.Value:
    fill = attribute(m.root, "value")
    content = np.zeros((), np.float32) if fill is None else fill.numpy().reshape(())
    narrow = content.dtype == np.int64 and abs(content.item()) < 2**31
    return m.op.Expand(content.astype(np.int32) if narrow else content, shape)


@_formula("Shape")
def _shape(m: Match, x: ir.Value) -> ir.Value:
    cast = m.cast(x, Type.FLOAT)
    m.require(m.placement.is_on_device(cast), "the device cannot cast its operand either")
    return m.copy(m.root, cast)


@_formula("Size")
def _size(m: Match, x: ir.Value) -> ir.Value:
    return m.op.ReduceProd(shape_of(m, x), keepdims=0)


@_formula("com.microsoft.FusedMatMul")
@_in_fp32
def _fused_mat_mul(m: Match, *pair: ir.Value) -> ir.Value:
    batched = attribute(m.root, "transBatchA") or attribute(m.root, "transBatchB")
    m.require(not batched and min(len(m.shape(v)) for v in pair) >= 2, "it transposes batches")
    flags = (attribute(m.root, name) for name in ("transA", "transB"))
    sides = [swap_last_two(m, value) if flag else value for value, flag in zip(pair, flags)]
    return m.op.MatMul(m.op.Mul(sides[0], attribute(m.root, "alpha", 1.0)), sides[1])


@_formula("com.microsoft.BiasGelu")
def _bias_gelu(m: Match, x: ir.Value, bias: ir.Value) -> ir.Value:
    return m.ms.Gelu(m.op.Add(x, bias))
