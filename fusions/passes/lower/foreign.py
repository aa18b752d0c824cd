"""Other tools' fusions that fall back to the CPU, or that a kernel gets wrong."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.graph import MICROSOFT, Type, attribute, is_used, operand, result
from fusions.passes.attention.kernel import Attention, fused
from fusions.providers.hazards import hazards
from fusions.rewrite import Kind, Match, Replacement, any_op, rule
from fusions.rewrite.lengths import size, sizes
from fusions.rewrite.reshaping import reshape


def _is_in_trouble(m: Match) -> bool:
    falls_back = m.workspace.placement.falls_back(m.root)
    return falls_back or bool(hazards(m.root, m.owner, m.target, m.facts))


@rule(any_op(f"{MICROSOFT}.Attention"), kind=Kind.LOWERING)
def foreign_fusion_lowering(m: Match) -> Replacement:
    """Restate Attention, MultiHeadAttention and EmbedLayerNormalization from other tools in a
    form that the target runs, and runs right."""
    if not _is_in_trouble(m):
        return None
    node = m.root
    m.require(not operand(node, 4) and not result(node, 1), "it has a past")
    m.require(not attribute(node, "do_rotary"), "it applies rotary embedding")
    third = dims.divide(m.shape(m.input(1))[1], 3)
    widths = m.need(
        dims.static(attribute(node, "qkv_hidden_sizes") or [third or 0] * 3), "no width"
    )
    projected = m.op.MatMul(m.input(0), m.input(1))
    if (bias := operand(node, 2)) is not None:
        projected = m.op.Add(projected, bias)
    query, key, value = m.emit("Split", projected, outputs=3, axis=2, split=widths)
    heads, scale = attribute(node, "num_heads"), attribute(node, "scale")
    return Attention(query, key, value, heads, scale, _bias(m, operand(node, 3), key)).build(m)[0]


@foreign_fusion_lowering.rule(fused)
def _multi_head(m: Match) -> Replacement:
    if not _is_in_trouble(m):
        return None
    node = m.root
    m.require(operand(node, 2) and not any(node.inputs[8:]), "its inputs are packed or shared")
    past = node.inputs[6:8] if operand(node, 6) else ()
    m.require(not any(map(is_used, node.outputs[3 if past else 1 :])), "its extra outputs are read")
    m.require(not past or (result(node, 2) and not operand(node, 4)), "its past is not plain")
    query, key, value = (m.input(index) for index in range(3))
    heads, scale = attribute(node, "num_heads"), attribute(node, "scale")
    bias = _bias(m, operand(node, 4), key)
    restated = Attention(query, key, value, heads, scale, bias, past, operand(node, 3))
    return dict(zip(node.outputs[: 3 if past else 1], restated.build(m)))


def _bias(m: Match, mask: ir.Value | None, key: ir.Value) -> ir.Value | None:
    """Add a padding mask, given as flags or as lengths, to the root's attention bias."""
    m.require(not attribute(m.root, "unidirectional"), "it is causal")
    bias = operand(m.root, 5)
    if mask is None:
        return bias
    batch, keys, shape = m.shape(key)[0], m.shape(key)[-2], m.shape(mask)
    if shape == (batch,):
        positions = m.op.Range(0, size(m, keys, Type.INT32), 1)
        visible = m.op.Less(positions, m.op.Unsqueeze(mask, axes=[1]))
    else:
        m.require(shape[:1] == (batch,) and len(shape) in (2, 3), "its mask has an unusual shape")
        visible = m.op.Greater(mask, 0)
    rows = m.shape(visible)[1] if len(shape) == 3 else 1
    visible = reshape(m, visible, (batch, 1, rows, m.shape(visible)[-1]))
    zero = m.constant(0.0, m.dtype(key))
    penalty = m.op.Where(visible, zero, attribute(m.root, "mask_filter_value", -1e4))
    return penalty if bias is None else m.op.Add(penalty, bias)


@foreign_fusion_lowering.rule(any_op(f"{MICROSOFT}.EmbedLayerNormalization"))
def _embeddings(m: Match) -> Replacement:
    if not _is_in_trouble(m):
        return None
    node, (batch, tokens) = m.root, m.shape(m.input())
    positions = operand(node, 8) or m.op.Range(0, size(m, tokens, Type.INT32), 1)
    total = m.op.Add(m.op.Gather(m.input(2), m.input(0)), m.op.Gather(m.input(3), positions))
    if operand(node, 1) is not None:
        total = m.op.Add(total, m.op.Gather(m.input(4), m.input(1)))
    epsilon = attribute(node, "epsilon", 1e-12)
    normalized = m.op.LayerNormalization(total, m.input(5), m.input(6), epsilon=epsilon)
    if (mask := operand(node, 7)) is None:
        lengths = m.op.Expand(np.zeros((), np.int32), sizes(m, [batch]))
    else:
        lengths = m.op.ReduceSum(m.cast(m.op.Equal(mask, 1), Type.INT32), axes=[1], keepdims=0)
    return dict(zip(node.outputs, (normalized, lengths, total)))
