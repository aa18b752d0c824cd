import math

import onnx_ir as ir

from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.graph import Type, attributes, is_used
from fusions.passes.attention.heads import join_heads, repeat_heads, split_heads
from fusions.passes.attention.softmax import by_row, causal_bias, lowest, without_dead_rows
from fusions.passes.repair.mending import mended
from fusions.rewrite import Match, Replacement, any_op, lowering
from fusions.rewrite.reshaping import swap_last_two, with_rank

_UNDERSTOOD = {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"}


@lowering(any_op("Attention"))
def standard_attention_lowering(m: Match) -> Replacement:
    """Spell out the Attention operator of opset 23, which has no device kernel, so that
    `AttentionFusion` can take it."""
    if not m.placement.falls_back(m.root):
        return None
    node = m.site()
    settings = attributes(m.root).items()
    unusual = any(k not in _UNDERSTOOD and v != node.signature.default(k) for k, v in settings)
    unusual |= any(m.root.inputs[6:]) or any(map(is_used, m.root.outputs[3:]))
    m.require(not unusual, "it has an input, an output or an attribute that is not modelled")
    m.require(node.dtype() in (Type.FLOAT, Type.FLOAT16), "it is neither fp32 nor fp16")
    query, key, value = (m.input(index) for index in range(3))
    if flat := len(m.shape(query)) == 3:
        query = split_heads(m, query, node.count("q_num_heads"))
        key, value = (split_heads(m, each, node.count("kv_num_heads")) for each in (key, value))
    (_, heads, queries, width), *_ = (m.shape(each, rank=4) for each in (query, key, value))
    past: Dim = 0
    if node.has("past_key"):
        past = node.shape("past_key", rank=4)[2]
        key = m.op.Concat(node.value("past_key"), key, axis=2)
        value = m.op.Concat(node.value("past_value"), value, axis=2)
    presents = key, value
    key, value = (repeat_heads(m, each, heads) for each in presents)
    scaled = m.op.Mul(query, node.attribute("scale") or m.fixed(width, "head size") ** -0.5)
    scores = m.op.MatMul(scaled, swap_last_two(m, key))
    if cap := node.attribute("softcap"):
        scores = m.op.Mul(m.op.Tanh(m.op.Div(scores, cap)), cap)
    mask, alive = _mask(m, node, past, queries, m.shape(key)[2])
    weights = m.op.Softmax(scores if mask is None else m.op.Add(scores, mask), axis=-1)
    attended = m.op.MatMul(weights if alive is None else m.op.Mul(weights, alive), value)
    attended = m.vouch(attended, (*m.shape(query)[:3], m.shape(value)[3]))
    return dict(
        zip(m.root.outputs, mended(m, [join_heads(m, attended) if flat else attended, *presents]))
    )


def _mask(
    m: Match, node: Site, past: Dim, queries: Dim, keys: Dim
) -> tuple[ir.Value | None, ir.Value | None]:
    """Return what is added to the scores, and the factor that zeroes fully masked rows."""
    dtype, given = node.dtype(), node.operand("attn_mask")
    mask = given and with_rank(m, given, 4)
    if mask is not None and m.dtype(mask) == Type.BOOL:
        mask = m.op.Where(mask, m.constant(0.0, dtype), -math.inf)
    if node.attribute("is_causal") == 1:
        mask = causal_bias(m, past, queries, keys, dtype, -math.inf, mask)
    if mask is None or given is None:
        return mask, None
    # The runtime's kernel takes the lowest finite number for minus infinity.
    dead = by_row(m, "ReduceMin", m.op.LessOrEqual(mask, lowest(dtype)), dtype)
    return without_dead_rows(m, mask, dead)
