import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.dims import Unknowable
from fusions.graph import Array, array, attribute, scalar
from fusions.passes.operands import along, is_constant, largest, rounded, scaled
from fusions.passes.repair.mending import mended
from fusions.rewrite import Match, Replacement, any_op, op, rule, var

x, k = var(), var()
conv = any_op("Conv", "ConvTranspose")
pad = op.Pad(x, ...)


@rule(op.BatchNormalization(conv, ...))
def conv_folding(m: Match) -> Replacement:
    """Works a BatchNormalization, a scale or a bias after a convolution into its weights, and a Pad
    before it into its own padding."""
    training = attribute(m.root, "training_mode") or len(m.root.outputs) > 1
    m.require(not training, "the norm is training")
    gamma, beta, mean, variance = (
        m.need(array(value), "the statistics are not constants").astype(np.float64)
        for value in m.root.inputs[1:]
    )
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(variance + attribute(m.root, "epsilon", 1e-5))
    return _affine(m, factor, beta - mean * factor)


@conv_folding.rule(op.Add(conv, k))
def _add(m: Match) -> Replacement:
    return _affine(m, None, along(m, m[k], m[conv], 1)) if is_constant(m[k]) else None


@conv_folding.rule(op.Mul(conv, k))
def _mul(m: Match) -> Replacement:
    return _affine(m, along(m, m[k], m[conv], 1), None) if is_constant(m[k]) else None


@conv_folding.rule(op.Conv(pad, ...))
def _pad(m: Match) -> Replacement:
    site = m.site(m.node(pad))
    given = site.operand("constant_value")
    fill = site.attribute("value", 0) if given is None else scalar(given)
    zeros = fill == 0 and site.attribute("mode", "constant") == "constant"
    m.require(zeros, "the padding may not be zeros")
    pads = m.need(None if site.has("axes") else site.numbers("pads"), "the Pad names its axes")
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if any(before[:2] + after[:2]):
        return None
    m.require(min(pads) >= 0, "the Pad crops")
    m.require(
        attribute(m.root, "auto_pad", "NOTSET") in ("NOTSET", "VALID"), "the Conv has auto_pad"
    )
    added = before[2:] + after[2:]
    total = [a + b for a, b in zip(added, attribute(m.root, "pads", [0] * len(added)))]
    return mended(m, [m.copy(m.root, m[x], pads=total, auto_pad=None)])[0]


def _affine(m: Match, factor: Array | None, shift: Array | None) -> ir.Value:
    node, channels = m.node(conv), m.shape(m[conv])[1]
    site = m.site(node)
    source, kernel, old_bias = site.value("X"), site.value("W"), site.operand("B")
    vectors = [each for each in (factor, shift) if each is not None]
    if any(each.shape != (channels,) for each in vectors):
        raise Unknowable
    bias = np.zeros(len(vectors[0])) if old_bias is None else m.weight(old_bias).numpy()
    if factor is not None:
        tensor, axis = m.weight(kernel), 1 if node.op_type == "ConvTranspose" else 0
        shape = weights.dims(tensor)
        m.require(shape[axis] == channels, "the transposed convolution has groups")
        by_channel = np.expand_dims(factor, tuple(range(1, len(shape) - axis)))
        kernel = scaled(m, tensor, by_channel, afterwards=True)
        bias = bias * factor.astype(np.float64)
    if shift is None and old_bias is None:
        return m.copy(node, source, kernel)
    total = bias.astype(np.float64) + (0 if shift is None else shift)
    return m.copy(node, source, kernel, rounded(m, total, m.dtype(m.output), beside=largest(total)))
