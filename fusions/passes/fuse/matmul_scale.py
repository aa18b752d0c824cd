import numpy as np

from fusions.graph import constant, producer, scalar, sole_reader
from fusions.passes.operands import along, is_constant, largest, rounded, scaled
from fusions.passes.projections import QUANTIZED, Projection
from fusions.rewrite import Match, Replacement, any_op, op, rule, var

x, w, bias, k = var(), var(), var(), var()
product = op.MatMul(x, w)
linear = op.Add(product, bias) | product
quantized = any_op(QUANTIZED)
times, over = op.Mul(x, k), op.Div(x, k)


@rule(op.Mul(linear, k) | op.Div(linear, k))
def mat_mul_scale_folding(m: Match) -> Replacement:
    """Works a constant factor before or after a MatMul into its weights."""
    if not (_is_matrix(m) and is_constant(m[k])) or (bias in m and not is_constant(m[bias])):
        return None
    if sole_reader(m[linear]) is None:
        return None
    factor = along(m, m[k], m[linear], -1).astype(np.float64)
    if m.root.op_type == "Div":
        m.require(factor.all(), "it divides by zero")
        factor = 1 / factor
    m.require(len(factor) == m.shape(m[w])[1], "the bias widens the product")
    result = m.op.MatMul(m[x], scaled(m, m.weight(m[w]), factor, afterwards=True))
    if bias in m:
        shift = along(m, m[bias], m[product], -1) * factor
        result = m.op.Add(result, rounded(m, shift, m.dtype(m.output), beside=largest(shift)))
    return result


@mat_mul_scale_folding.rule(op.MatMul(times | over, w))
def _before(m: Match) -> Replacement:
    number = scalar(m[k])
    if not _is_matrix(m) or not number or not np.isfinite(number):
        return None
    if producer(m[x], "Mul"):  # The factor may be the last of an activation, such as Gelu's half.
        return None
    m.require(len(m.shape(m[k])) <= len(m.shape(m[x])), "the factor raises the rank")
    factor = np.array([number if times in m else 1 / number])
    return m.op.MatMul(m[x], scaled(m, m.weight(m[w]), factor, afterwards=False))


@mat_mul_scale_folding.rule(op.Mul(quantized, k))
def _quantized(m: Match) -> Replacement:
    number, projection = scalar(m[k]), Projection.of(m.node(quantized))
    if not number or projection is None or m.shape(m.output) != m.shape(m[quantized]):
        return None
    scales = scaled(m, projection.tensors[1], np.array([number]), afterwards=True)
    return m.copy(projection.node, scales=scales)


def _is_matrix(m: Match) -> bool:
    tensor = constant(m[w])
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype.is_floating_point()
