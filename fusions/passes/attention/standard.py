import math

import onnx_ir as ir

from fusions.analysis.dims import Dim, divide
from fusions.graph import Type, attribute, attributes, is_used, operand, result
from fusions.passes.attention.kernel import join_heads, split_heads
from fusions.passes.attention.softmax import by_row, lowest, without_dead_rows
from fusions.rewrite import Kind, Match, Replacement, any_op, rule
from fusions.rewrite.lengths import size
from fusions.rewrite.reshaping import expand, reshape, transpose, with_rank

_UNDERSTOOD = {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"}


@rule(any_op("Attention"), kind=Kind.LOWERING)
def standard_attention_lowering(m: Match) -> Replacement:
    """Spell out the opset-23 Attention, which has no device kernel, for `AttentionFusion`."""
    node, dtype = m.root, m.dtype(m.output)
    if not m.workspace.placement.falls_back(node):
        return None
    defaults = m.site().signature.default
    others = [k for k, v in attributes(node).items() if k not in _UNDERSTOOD and v != defaults(k)]
    m.require(not others, f"it sets {', '.join(others)}")
    m.require(not operand(node, 6) and not any(map(is_used, node.outputs[3:])), "it is not plain")
    m.require(dtype in (Type.FLOAT, Type.FLOAT16), "it is neither fp32 nor fp16")
    query, key, value = (m.input(index) for index in range(3))
    ranks = {len(m.shape(each)) for each in (query, key, value)}
    caches = {len(m.shape(each)) for each in node.inputs[4:6] if each is not None}
    m.require(ranks in ({3}, {4}) and caches <= {4}, "its inputs have ranks that it does not take")
    flat = ranks == {3}
    if flat:
        query = split_heads(m, query, m.need(attribute(node, "q_num_heads"), "it has no heads"))
        groups = m.need(attribute(node, "kv_num_heads"), "it has no heads")
        key, value = split_heads(m, key, groups), split_heads(m, value, groups)
    past: Dim = 0
    if operand(node, 4) is not None:
        past = m.shape(m.input(4))[2]
        key, value = m.op.Concat(m.input(4), key, axis=2), m.op.Concat(m.input(5), value, axis=2)
    changes = {old: new for i, new in ((1, key), (2, value)) if (old := result(node, i))}
    _, heads, queries, width = m.shape(query)
    key, value = (_repeated(m, each, heads) for each in (key, value))
    scaled = m.op.Mul(query, attribute(node, "scale") or m.fixed(width, "head size") ** -0.5)
    scores = m.op.MatMul(scaled, transpose(m, key, (0, 1, 3, 2)))
    if cap := attribute(node, "softcap"):
        scores = m.op.Mul(m.op.Tanh(m.op.Div(scores, cap)), cap)
    mask, alive = _mask(m, past, queries, m.shape(key)[2])
    weights = m.op.Softmax(scores if mask is None else m.op.Add(scores, mask), axis=-1)
    attended = m.op.MatMul(weights if alive is None else m.op.Mul(weights, alive), value)
    return {m.output: join_heads(m, attended) if flat else attended, **changes}


def _repeated(m: Match, value: ir.Value, heads: Dim) -> ir.Value:
    batch, groups, *matrix = m.shape(value)
    if groups == heads:
        return value
    each = m.fixed(divide(heads, groups), "number of heads in a group")
    spread = expand(m, m.op.Unsqueeze(value, axes=[2]), (batch, groups, each, *matrix))
    return reshape(m, spread, (batch, heads, *matrix))


def _mask(m: Match, past: Dim, queries: Dim, keys: Dim) -> tuple[ir.Value | None, ir.Value | None]:
    """Return what is added to the scores, and the factor that zeroes fully masked rows."""
    dtype, given = m.dtype(m.output), operand(m.root, 3)
    mask, zero = given and with_rank(m, given, 4), m.constant(0.0, dtype)
    if mask is not None and m.dtype(mask) == Type.BOOL:
        mask = m.op.Where(mask, zero, -math.inf)
    if attribute(m.root, "is_causal") == 1:
        rows = m.op.Unsqueeze(m.op.Range(size(m, past), size(m, past + queries), 1), axes=[1])
        future = m.op.Greater(m.op.Range(0, size(m, keys), 1), rows)
        mask = m.op.Where(future, -math.inf, mask or zero)
    if mask is None or given is None:
        return mask, None
    # The runtime's kernel takes the lowest finite number for minus infinity.
    dead = by_row(m, "ReduceMin", m.op.LessOrEqual(mask, lowest(dtype)), dtype)
    return without_dead_rows(m, mask, dead)
