"""Other forms of a GroupQueryAttention."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.analysis.shapes import group_head_size
from fusions.graph import Type
from fusions.passes.attention.heads import join_heads, split_heads
from fusions.passes.attention.operator import Rotary
from fusions.passes.attention.softmax import hiding
from fusions.passes.repair.pieces import Outputs, cropped
from fusions.rewrite import Match
from fusions.rewrite.lengths import size
from fusions.rewrite.reshaping import expand, reshape, swap_last_two

_UNDERSTOOD = 12
"""The inputs up to `head_sink`."""


def idle_sink(m: Match, node: Site) -> Outputs:
    """The sink is one more score in each row, and this one gets no weight."""
    idle = np.full(node.count("num_heads"), -np.inf, node.dtype().numpy())
    return m.copy_all(node.node, head_sink=node.operand("head_sink") or idle, smooth_softmax=1)


def newer_attribute(m: Match, node: Site) -> Outputs:
    return m.copy_all(node.node, k_quant_type="NONE")


def empty_past(m: Match, node: Site) -> Outputs:
    shape = node.length(0, 0), node.count("kv_num_heads"), 0, group_head_size(node)
    nothing = expand(m, m.constant(np.zeros((1, *shape[1:]), node.dtype().numpy())), shape)
    return m.copy_all(node.node, past_key=nothing, past_value=nothing)


def separate_rotary(m: Match, node: Site) -> Outputs:
    if any(node.node.inputs[_UNDERSTOOD:]):
        return None
    tables = dict.fromkeys(("cos_cache", "sin_cache", "position_ids"))
    settings = dict.fromkeys(("do_rotary", "rotary_interleaved"))
    return m.copy_all(node.node, *_turned(m, node), **tables, **settings)


def spelt_out(m: Match, node: Site) -> Outputs:
    if any(node.node.inputs[_UNDERSTOOD:]) or len(node.node.outputs) > 3:
        return None
    heads, groups = node.count("num_heads"), node.count("kv_num_heads")
    query, *new = _turned(m, node)
    slots = _slots(m, node)
    pasts = node.operand("past_key"), node.operand("past_value")
    presents = [_present(m, node, slots, past, each) for past, each in zip(pasts, new)]
    presents = [split_heads(m, each, groups) for each in presents]
    key, value = (m.op.Unsqueeze(each, axes=[2]) for each in presents)
    scale = node.attribute("scale") or group_head_size(node) ** -0.5
    query = _grouped(m, m.op.Mul(split_heads(m, query, heads), scale), groups)
    scores = m.op.MatMul(query, swap_last_two(m, key))
    if cap := node.attribute("softcap"):
        scores = m.op.Mul(m.op.Tanh(m.op.Div(scores, cap)), cap)
    if (bias := node.operand("attention_bias")) is not None:
        scores = m.op.Add(scores, _grouped(m, bias, groups))
    scores = m.op.Where(_visible(m, node, slots), scores, hiding(node.dtype()))
    scores = m.vouch(scores, (*m.shape(query)[:-1], *m.shape(slots)))
    attended = m.vouch(m.op.MatMul(_weights(m, node, scores), value), m.shape(query))
    batch, *_, queries, width = m.shape(query)
    return [join_heads(m, reshape(m, attended, (batch, heads, queries, width))), *presents]


def _grouped(m: Match, value: ir.Value, groups: int) -> ir.Value:
    """[batch, heads, rows, columns] -> [batch, groups, heads of a group, rows, columns]"""
    batch, heads, *matrix = m.shape(value, rank=4)
    groups = 1 if heads == 1 else groups
    return reshape(m, value, (batch, groups, dims.number(heads) // groups, *matrix))


def _turned(m: Match, node: Site) -> Sequence[ir.Value]:
    """Return the queries, keys and values after the rotary embedding."""
    counts = node.count("num_heads"), node.count("kv_num_heads"), node.count("kv_num_heads")
    if node.has("key"):
        given = [node.value(name) for name in ("query", "key", "value")]
    else:
        widths = [count * group_head_size(node) for count in counts]
        given = list(m.emit("Split", node.value("query"), outputs=3, axis=2, split=widths))
    if not node.attribute("do_rotary"):
        return given
    tables = node.value("cos_cache"), node.value("sin_cache")
    settings = node.attribute("rotary_interleaved", 0), 2 * node.fixed("cos_cache", 1)
    rotary = Rotary(_rows(m, node), *tables, *settings)
    return [*(rotary.turn(m, value, count) for value, count in zip(given[:2], counts)), given[2]]


def _rows(m: Match, node: Site) -> ir.Value:
    """Of a first prompt's position ids the CPU's kernel reads only the first, as an offset."""
    positions = m.cast(_positions(m, node), Type.INT64)
    if (given := node.operand("position_ids")) is None:
        return positions
    total = m.cast(node.value("total_sequence_length"), Type.INT64)
    is_first = m.op.Equal(total, size(m, node.length(0, 1)))
    offset = m.op.Slice(given, starts=[0, 0], ends=[1, 1])
    rows = m.op.Where(is_first, m.op.Add(positions, offset), given)
    return m.vouch(rows, node.shape()[:2])


def _lengths(m: Match, node: Site) -> ir.Value:
    """[batch, 1]: how many keys each entry has, the new ones included."""
    return m.op.Add(reshape(m, node.value("seqlens_k"), (node.length(0, 0), 1)), 1)


def _starts(m: Match, node: Site) -> ir.Value:
    """[batch, 1]: where the new keys go. A first prompt may be padded, and so seem to be short."""
    starts = m.op.Sub(_lengths(m, node), size(m, node.length(0, 1), Type.INT32))
    return m.op.Where(m.op.Less(starts, 0), 0, starts)


def _positions(m: Match, node: Site) -> ir.Value:
    """[batch, queries]"""
    return m.op.Add(_starts(m, node), m.op.Range(0, size(m, node.length(0, 1), Type.INT32), 1))


def _slots(m: Match, node: Site) -> ir.Value:
    """Count the places of the present. A past that has room for the new keys keeps its length."""
    total = m.op.Reshape(
        m.cast(node.value("total_sequence_length"), Type.INT64), np.zeros(0, np.int64)
    )
    if node.has("past_key"):
        total = m.op.Max(total, size(m, node.length("past_key", 2)))
    return m.op.Range(0, m.cast(total, Type.INT32), 1)


def _present(
    m: Match, node: Site, slots: ir.Value, past: ir.Value | None, new: ir.Value
) -> ir.Value:
    """[batch, slots, groups * size]"""
    if past is None:
        return m.vouch(m.alias(new), (m.shape(new)[0], *m.shape(slots), m.shape(new)[2]))
    before, queries = (size(m, n, Type.INT32) for n in (m.shape(past)[2], node.length(0, 1)))
    after = m.op.Sub(slots, _starts(m, node))
    is_filled = m.op.Less(after, queries)
    sources = m.op.Where(m.op.Less(after, 0), slots, m.op.Add(after, before))
    sources = m.cast(m.op.Where(is_filled, sources, 0), Type.INT64)
    both = m.op.Concat(join_heads(m, past), new, axis=1)
    taken = m.op.GatherND(both, m.op.Unsqueeze(sources, axes=[2]), batch_dims=1)
    kept = m.op.Where(m.op.Unsqueeze(is_filled, axes=[2]), taken, 0.0)
    return m.vouch(kept, (m.shape(new)[0], *m.shape(slots), m.shape(new)[2]))


def _visible(m: Match, node: Site, slots: ir.Value) -> ir.Value:
    """[batch, 1, 1, queries, slots]"""
    age = m.op.Sub(m.op.Unsqueeze(_positions(m, node), axes=[1, 2, 4]), slots)
    if (window := node.attribute("local_window_size", -1)) > 0:
        age = m.op.Where(m.op.Less(age, window), age, -1)
    return m.op.Greater(age, -1)


def _weights(m: Match, node: Site, scores: ir.Value) -> ir.Value:
    sink = node.operand("head_sink")
    if sink is None and node.attribute("smooth_softmax") != 1:
        return m.op.Softmax(scores, axis=4)
    *rows, _ = m.shape(scores)
    sink = reshape(m, sink, (*rows[1:3], 1, 1)) if sink else m.constant(0.0, node.dtype())
    weights = m.op.Softmax(m.op.Concat(scores, expand(m, sink, (*rows, 1)), axis=4), axis=4)
    return m.vouch(cropped(m, weights, {4: (0, 1)}), m.shape(scores))
