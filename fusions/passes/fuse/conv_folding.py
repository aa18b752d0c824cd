import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.dims import Unknowable
from fusions.analysis.windows import pads_itself, windows
from fusions.graph import Array, Type, array, attribute
from fusions.passes.operands import along, is_constant, largest, pads_with_zeros, rounded, scaled
from fusions.passes.repair.mending import mended
from fusions.rewrite import Match, Replacement, any_op, op, rule, var

x, k = var(), var()
conv = any_op("Conv", "ConvTranspose")
pad, wide, narrow = op.Pad(x, ...), op.Conv(x, ...), op.Conv(x, ...)
before = op.BatchNormalization(x, ...)


@rule(op.BatchNormalization(conv, ...))
def conv_folding(m: Match) -> Replacement:
    """Works a BatchNormalization, a scale or a bias after a convolution into its weights, and a Pad
    before it into its own padding."""
    return _affine(m, *_statistics(m, m.root))


def _statistics(m: Match, norm: ir.Node) -> tuple[Array, Array]:
    """Return the factor and the shift that a BatchNormalization amounts to."""
    training = attribute(norm, "training_mode") or len(norm.outputs) > 1
    m.require(not training, "the norm is training")
    gamma, beta, mean, variance = (
        m.need(array(value), "the statistics are not constants").astype(np.float64)
        for value in norm.inputs[1:]
    )
    with np.errstate(all="ignore"):
        factor = gamma / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
    return factor, beta - mean * factor


@conv_folding.rule(op.Add(conv, k))
def _add(m: Match) -> Replacement:
    return _affine(m, None, along(m, m[k], m[conv], 1)) if is_constant(m[k]) else None


@conv_folding.rule(op.Mul(conv, k))
def _mul(m: Match) -> Replacement:
    return _affine(m, along(m, m[k], m[conv], 1), None) if is_constant(m[k]) else None


@conv_folding.rule(op.Add(wide, narrow))
def _branches(m: Match) -> Replacement:
    """A 1x1 convolution beside a wider one is one more term at the centre of that one's kernel."""
    big, small = m.site(m.node(wide)), m.site(m.node(narrow))
    if m[wide] is m[narrow] or big.attribute("group", 1) != small.attribute("group", 1):
        return None
    alike = big.shape("W")[:2] == small.shape("W")[:2] and big.dtype() == Type.FLOAT
    if not alike or pads_itself(big) or pads_itself(small):
        return None
    for one, other in zip(windows(big), windows(small)):
        centred = one.size % 2 and one.before == one.after == one.reach // 2
        if not centred or (other.size, other.before, other.after, other.stride) != (
            1,
            0,
            0,
            one.stride,
        ):
            return None
    kernel, term = (m.weight(site.value("W")) for site in (big, small))
    shape = weights.dims(kernel)
    border = [(0, 0), (0, 0), *((size // 2,) * 2 for size in shape[2:])]
    total = weights.by_rows("centre", lambda a, b: a + np.pad(b, border), kernel, term, shape=shape)
    biases = [m.weight(site.value("B")).numpy() for site in (big, small) if site.has("B")]
    return m.copy(big.node, m[x], total, B=sum(biases) if biases else None)


@conv_folding.rule(op.Conv(before, ...))
def _norm_before(m: Match) -> Replacement:
    """Without padding, every term of a sum has been scaled and shifted."""
    site, (scale, shift) = m.site(), _statistics(m, m.node(before))
    is_padded = pads_itself(site) or any(site.attribute("pads", ()))
    if is_padded or site.attribute("group", 1) > 1 or site.dtype() != Type.FLOAT:
        return None
    kernel = m.weight(site.value("W"))
    space = tuple(range(1, len(kernel.shape) - 1))
    bias = [(rows.sum(tuple(a + 1 for a in space)) @ shift) for rows in weights.blocks(kernel)]
    total = np.concatenate(bias) + (m.weight(site.value("B")).numpy() if site.has("B") else 0)
    new = scaled(m, kernel, np.expand_dims(scale, space), afterwards=False)
    return m.copy(m.root, m[x], new, rounded(m, total, Type.FLOAT))


@conv_folding.rule(op.Conv(pad, ...))
def _pad(m: Match) -> Replacement:
    site = m.site(m.node(pad))
    m.require(pads_with_zeros(site), "the padding may not be zeros")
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
