"""The cores of layer and RMS normalization. `NormFolding` then adds scale, bias and casts."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import NORMS
from fusions.graph import Type, array, attribute, is_used, operand, operands
from fusions.passes.operands import finite
from fusions.rewrite import Kind, Match, Pattern, Replacement, any_op, number, op, rule, var, whole
from fusions.rewrite.reshaping import reshape

x, gamma, beta, epsilon = var(), var(), var(), number()
mean = op.ReduceMean(x, ...)
centred, centred_again = op.Sub(x, mean), op.Sub(x, mean)
variance = op.ReduceMean(centred_again**2, ...)
mean_square = op.ReduceMean(x**2, ...)
inverse_deviation = (variance + epsilon) ** -0.5
inverse_rms = (mean_square + epsilon) ** -0.5
multiplier = whole(gamma * inverse_deviation)


@rule(centred * inverse_deviation | gamma * centred * inverse_deviation)
def layer_norm_fusion(m: Match) -> Replacement:
    """(x - mean) / sqrt(variance + epsilon) -> LayerNormalization, standard from opset 17."""
    core = _normalized(m, "LayerNormalization", mean, variance)
    return m.op.Mul(core, m[gamma]) if gamma in m else core


@layer_norm_fusion.rule(op.Add(op.Mul(x, multiplier), op.Sub(beta, op.Mul(mean, multiplier))))
def _as_batch_norm(m: Match) -> Replacement:
    """The spelling in which the scale is applied to the input and to the mean apart."""
    core = _normalized(m, "LayerNormalization", mean, variance)
    return m.op.Add(m.op.Mul(core, m[gamma]), m[beta])


@rule(x * inverse_rms | gamma * x * inverse_rms)
def rms_norm_fusion(m: Match) -> Replacement:
    """x / sqrt(mean(x^2) + epsilon) -> RMSNormalization from opset 23, and below it
    SimplifiedLayerNormalization."""
    name = "RMSNormalization" if m.has("RMSNormalization") else "SimplifiedLayerNormalization"
    core = _normalized(m, name, mean_square)
    return m.op.Mul(core, m[gamma]) if gamma in m else core


def _normalized(m: Match, name: str, *means: Pattern) -> ir.Value:
    shape, dtype = m.shape(m[x]), m.dtype(m[x])
    m.require(dtype in (Type.FLOAT, Type.FLOAT16), "the kernels compute in fp32 at most")
    sites = [m.site(m.node(each)) for each in means]
    m.require(all(site.attribute("keepdims", 1) for site in sites), "a mean drops its axes")
    axes, *others = (sorted(site.axes(len(shape)) or ()) for site in sites)
    m.require(all(each == axes for each in others), "mean and variance have different axes")
    m.require(axes and axes == list(range(axes[0], len(shape))), "its axes are not the last ones")
    extent = m.need(dims.static(shape[axes[0] :]), "the normalized length is not fixed")
    m.require(m.number(epsilon) >= 0 and all(extent), "it may divide by zero")
    ones = np.ones(extent, dtype.numpy())
    return m.emit(name, m[x], ones, axis=-len(axes), epsilon=m.number(epsilon))[0]
