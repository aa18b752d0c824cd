"""The cores of layer and RMS normalization. `NormFolding` then adds scale, bias and casts."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.graph import Type, attribute
from fusions.providers.hazard import FP16_STATISTICS
from fusions.rewrite import Match, Pattern, Replacement, number, op, rule, var, whole
from fusions.rewrite.reshaping import reshape

x, gamma, beta, epsilon = var(), var(), var(), number()


def _mean_of(pattern: Pattern) -> Pattern:
    return op.ReduceMean(pattern, ...) | op.GlobalAveragePool(pattern)


mean = _mean_of(x)
centred, centred_again = op.Sub(x, mean), op.Sub(x, mean)
variance = _mean_of(centred_again**2)
mean_square = _mean_of(x**2)
inverse_deviation = (variance + epsilon) ** -0.5
inverse_rms = (mean_square + epsilon) ** -0.5
squares, count = op.ReduceSumSquare(centred, ...), number()
multiplier = whole(gamma * inverse_deviation)


@rule(centred * inverse_deviation | gamma * centred * inverse_deviation)
def layer_norm_fusion(m: Match) -> Replacement:
    """Replaces the formula (x - mean) / sqrt(variance + epsilon) by one LayerNormalization."""
    core = _normalized(m, "LayerNormalization", mean, variance)
    return m.op.Mul(core, m[gamma]) if gamma in m else core


@layer_norm_fusion.rule(op.Add(op.Mul(x, multiplier), op.Sub(beta, op.Mul(mean, multiplier))))
def _as_batch_norm(m: Match) -> Replacement:
    """The spelling in which the scale is applied to the input and to the mean apart."""
    core = _normalized(m, "LayerNormalization", mean, variance)
    return m.op.Add(m.op.Mul(core, m[gamma]), m[beta])


@layer_norm_fusion.rule(
    op.BatchNormalization(x, gamma, beta, op.Squeeze(mean, ...), op.Div(squares, count), ...)
)
def _with_rows_as_channels(m: Match) -> Replacement:
    """The spelling that computes each row's statistics, and hands them to BatchNormalization."""
    shape, ranges = m.shape(m[x]), m.ranges()
    others = [0, *range(2, len(shape))]
    axes = [_axes(m.site(m.node(each)), len(shape)) for each in (mean, squares)]
    kept = attribute(m.node(mean), "keepdims", 1)
    by_row = shape[:1] == (1,) and axes == [others, others] and kept
    m.require(by_row, "its statistics are not by row")
    width = m.fixed(dims.product(shape[2:]), "normalized length")
    m.require(width == m.number(count), "the sum of squares is not divided by their number")
    plain = ranges.within(m[gamma], 1, 1) and ranges.within(m[beta], 0, 0)
    m.require(plain and len(m.root.outputs) == 1, "it scales rows, or is training")
    rows, epsilon = reshape(m, m[x], (shape[1], width)), attribute(m.root, "epsilon", 1e-5)
    return reshape(m, _kernel(m, "LayerNormalization", rows, (width,), epsilon), shape)


@rule(x * inverse_rms | gamma * x * inverse_rms)
def rms_norm_fusion(m: Match) -> Replacement:
    """Replaces the formula x / sqrt(mean(x^2) + epsilon) by one SimplifiedLayerNormalization, or by
    the standard RMSNormalization from opset 23."""
    name = "RMSNormalization" if m.has("RMSNormalization") else "SimplifiedLayerNormalization"
    core = _normalized(m, name, mean_square)
    return m.op.Mul(core, m[gamma]) if gamma in m else core


def _axes(site: Site, rank: int) -> list[int]:
    if site.node.op_type == "GlobalAveragePool":
        return list(range(2, rank))
    every = () if site.attribute("noop_with_empty_axes") else range(rank)
    return sorted(site.axes(rank) or every)


def _normalized(m: Match, name: str, *means: Pattern) -> ir.Value:
    shape, sites = m.shape(m[x]), [m.site(m.node(each)) for each in means]
    m.require(all(site.attribute("keepdims", 1) for site in sites), "a mean drops its axes")
    axes, *others = (_axes(site, len(shape)) for site in sites)
    m.require(all(each == axes for each in others), "mean and variance have different axes")
    m.require(axes and axes == list(range(axes[0], len(shape))), "its axes are not the last ones")
    extent = [m.fixed(shape[axis], "normalized length") for axis in axes]
    return _kernel(m, name, m[x], extent, m.number(epsilon))


def _kernel(m: Match, name: str, source: ir.Value, extent: Sequence[int], eps: float) -> ir.Value:
    dtype = m.dtype(source)
    m.require(dtype in (Type.FLOAT, Type.FLOAT16), "the kernels take only fp32 and fp16")
    m.require(eps >= 0 and all(extent), "its epsilon is negative, or its rows are empty")
    if dtype == Type.FLOAT16:
        m.excuses.add(FP16_STATISTICS)
    return m.emit(name, source, np.ones(extent, dtype.numpy()), axis=-len(extent), epsilon=eps)[0]
