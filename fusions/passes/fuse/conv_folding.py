import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.dims import Unknowable
from fusions.graph import Array, array, attribute, is_used, operand, scalar
from fusions.passes.operands import along, is_constant, largest, rounded, scaled
from fusions.rewrite import Match, Replacement, any_op, op, rule, var

x, k = var(), var()
conv = any_op("Conv", "ConvTranspose")
pad = op.Pad(x, ...)


@rule(op.BatchNormalization(conv, ...))
def conv_folding(m: Match) -> Replacement:
    """Fold a BatchNormalization, Add or Mul after a convolution, or a Pad before it, into it."""
    training = attribute(m.root, "training_mode") or any(map(is_used, m.root.outputs[1:]))
    m.require(not training and len(m.root.outputs) == 1, "the norm is training")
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
    site, fill = m.site(m.node(pad)), operand(m.node(pad), 2)
    zeros = site.attribute("value", 0) == 0 and (fill is None or scalar(fill) == 0)
    m.require(
        zeros and site.attribute("mode", "constant") == "constant", "the padding is not zeros"
    )
    pads = m.need(None if site.numbers("axes") else site.numbers("pads"), "the Pad names its axes")
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    m.require(min(pads) >= 0 and not any(before[:2] + after[:2]), "the Pad is not only spatial")
    m.require(attribute(m.root, "auto_pad", "NOTSET") in ("NOTSET", "VALID"), "it pads by itself")
    added = before[2:] + after[2:]
    total = [a + b for a, b in zip(added, attribute(m.root, "pads", [0] * len(added)))]
    return m.copy(m.root, m[x], pads=total, auto_pad=None)


def _affine(m: Match, factor: Array | None, shift: Array | None) -> ir.Value:
    node, channels = m.node(conv), m.shape(m[conv])[1]
    source, kernel, old_bias = node.inputs[0], node.inputs[1], operand(node, 2)
    vectors = [each for each in (factor, shift) if each is not None]
    if any(each.shape != (channels,) for each in vectors):
        raise Unknowable
    bias = np.zeros(len(vectors[0])) if old_bias is None else m.weight(old_bias).numpy()
    if factor is not None:
        tensor, axis = m.weight(kernel), int(node.op_type == "ConvTranspose")
        shape = weights.dims(tensor)
        m.require(shape[axis] == channels, "the transposed convolution has groups")
        kernel = scaled(
            m, tensor, factor.reshape(-1, *[1] * (len(shape) - axis - 1)), afterwards=True
        )
        bias = bias * factor.astype(np.float64)
    if shift is None and old_bias is None:
        return m.copy(node, source, kernel)
    total = bias.astype(np.float64) + (0 if shift is None else shift)
    return m.copy(node, source, kernel, rounded(m, total, m.dtype(m.output), beside=largest(total)))
