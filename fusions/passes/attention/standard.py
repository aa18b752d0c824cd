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
    """The Attention operator of opset 23 would run on the CPU; this pass spells it out, so that it
    can be fused for the GPU like any other attention."""
    if not m.placement.falls_back(m.root):
        return None
    node = m.site()
    m.require(_is_modelled(node), "it has an input, an output or an attribute that is not modelled")
    m.require(node.dtype() in (Type.FLOAT, Type.FLOAT16), "it is neither fp32 nor fp16")
    query, key, value = map(node.value, ("Q", "K", "V"))
    if flat := len(m.shape(query)) == 3:
        query = split_heads(m, query, node.count("q_num_heads"))
        key, value = (split_heads(m, each, node.count("kv_num_heads")) for each in (key, value))
    _, heads, queries, width = m.shape(query, rank=4)
    past: Dim = 0
    if node.has("past_key"):
        past = node.shape("past_key", rank=4)[2]
        key = m.op.Concat(node.value("past_key"), key, axis=2)
        value = m.op.Concat(node.value("past_value"), value, axis=2)
    presents, (_, _, keys, _) = (key, value), m.shape(key, rank=4)
    key, value = (repeat_heads(m, each, heads) for each in presents)
    scaled = m.op.Mul(query, node.attribute("scale") or m.fixed(width, "head size") ** -0.5)
    scores = m.op.MatMul(scaled, swap_last_two(m, key))
    if cap := node.attribute("softcap"):
        scores = m.op.Mul(m.op.Tanh(m.op.Div(scores, cap)), cap)
    mask, alive = _mask(m, node, past, queries, keys)
    weights = m.op.Softmax(scores if mask is None else m.op.Add(scores, mask), axis=-1)
    attended = m.op.MatMul(weights if alive is None else m.op.Mul(weights, alive), value)
    attended = m.vouch(attended, (*m.shape(query)[:-1], m.shape(value)[-1]))
    results = mended(m, [join_heads(m, attended) if flat else attended, *presents])
    return dict(zip(m.root.outputs, results))


def _is_modelled(node: Site) -> bool:
    settings = attributes(node.node).items()
    changed = {name for name, given in settings if given != node.signature.default(name)}
    scores = node.result("qk_matmul_output")
    return (
        changed <= _UNDERSTOOD
        and not node.has("nonpad_kv_seqlen")
        and (scores is None or not is_used(scores))
    )


def _mask(
    m: Match, node: Site, past: Dim, queries: Dim, keys: Dim
) -> tuple[ir.Value | None, ir.Value | None]:
    """Return what is added to the scores, and the factor that zeroes fully masked rows."""
    dtype, given = node.dtype(), node.operand("attn_mask")
    mask = None if given is None else with_rank(m, given, 4)
    if mask is not None and m.dtype(mask) == Type.BOOL:
        mask = m.op.Where(mask, m.constant(0.0, dtype), -math.inf)
    if node.attribute("is_causal") == 1:
        mask = causal_bias(m, past, queries, keys, dtype, -math.inf, mask)
    if mask is None or given is None:
        return mask, None
    # The runtime's kernel takes the lowest finite number for minus infinity.
    dead = by_row(m, "ReduceMin", m.op.LessOrEqual(mask, lowest(dtype)), dtype)
    return without_dead_rows(m, mask, dead)
