"""The forms in which a target can run the internal operator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.views import count_transposes, view_chain
from fusions.conventions import is_unpadded
from fusions.graph import MICROSOFT, Type, result, sole_reader
from fusions.passes.attention.heads import join_heads, repeat_heads, split_heads
from fusions.passes.attention.operator import Attention
from fusions.passes.repair.mending import mended
from fusions.providers.hazard import Way
from fusions.rewrite import Choice, Match, Refusal
from fusions.rewrite.lengths import size, sizes
from fusions.rewrite.reshaping import expand, reshape, swap_last_two, transpose

Outputs = Sequence[ir.Value]
"""The result and, if there is a past, the present keys and values."""


def fused(m: Match, attention: Attention) -> Outputs:
    """Build the fastest fused form that is right on the target, or raise `Refusal`."""
    refusals, without = [], [Way.FORMULA, Way.SEPARATE_ROTARY]
    if is_unpadded(m.facts.model):  # Only GroupQueryAttention can take its cache in place.
        m.excuses.add("continued-batch")
    else:
        without.append(Way.IDLE_SINK)
    for form in (_turning_group_query, _group_query, _multi_head, _multi_head_after_concat):
        try:
            if (outputs := form(m, attention)) is not None:
                return mended(m, outputs, _is_worth_it, without)
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[-1]


def plain(m: Match, attention: Attention) -> Outputs:
    """Spell it out in operators that every provider has."""
    attention, presents = _after_concat(m, _after_rotary(m, attention))
    key, value = (
        repeat_heads(m, each, attention.heads) for each in (attention.key, attention.value)
    )
    query = m.op.Mul(split_heads(m, attention.query, attention.heads), attention.scale)
    scores = m.op.MatMul(query, swap_last_two(m, key))
    if attention.bias is not None:
        scores = m.op.Add(scores, attention.bias)
    return join_heads(m, m.op.MatMul(m.op.Softmax(scores, axis=3), value)), *presents


def _is_worth_it(m: Match, node: ir.Node) -> None:
    limit = m.target.main.costs.long_attention if m.target.main else None
    if limit is None or node.op_type != "MultiHeadAttention":
        return
    site = m.site(node)
    is_off_flash = result(node, 3) or m.shape(node.outputs[0]) != site.shape("query")
    if is_off_flash and m.sizes.at_most(limit, site.length("query", 1) * site.length("key", -2)):
        raise Choice(
            "at this length the fused form that is right on every adapter is slower than MatMul "
            "and Softmax; --adapter allows the flash kernel"
        )


def _turning_group_query(m: Match, attention: Attention) -> Outputs | None:
    """The kernel looks each token up in its tables by its place among the keys, and reads no other
    row. So the model's own rows need only be put there."""
    if (rotary := attention.rotary) is None or not _suits_group_query(m, attention):
        return None
    queries, keys, (rows, half) = (
        m.shape(attention.query)[1],
        attention.keys(m),
        m.shape(rotary.cos),
    )
    if rows != queries or (rows != 1 and m.fact(rotary.rows).items != (0,)):
        return None
    cos, sin = (
        expand(m, table, (keys, half))
        if rows == 1
        else m.vouch(m.op.Pad(table, sizes(m, (keys - rows, 0, 0, 0))), (keys, half))
        for table in (rotary.cos, rotary.sin)
    )
    inside = {"cos_cache": cos, "sin_cache": sin, "rotary_interleaved": rotary.interleaved}
    return _grouped(m, attention, do_rotary=1, **inside)


def _suits_group_query(m: Match, attention: Attention) -> bool:
    mask, queries = attention.mask, m.shape(attention.query)[1]
    if attention.past is None or m.shape(attention.key)[2] != queries:
        return False
    if attention.bias is not None and (mask is None or mask.padding is not None):
        return False
    if queries != 1:
        return mask is not None and mask.causal
    # For one token MultiHeadAttention is as fast, unless it needs help.
    needs_help = attention.rotary or (mask and mask.window) or attention.groups(m) < attention.heads
    return bool(needs_help) or is_unpadded(m.facts.model)


def _group_query(m: Match, attention: Attention) -> Outputs | None:
    return _grouped(m, _after_rotary(m, attention)) if _suits_group_query(m, attention) else None


def _grouped(m: Match, attention: Attention, **settings: Any) -> Outputs:
    """The kernel knows causal masks and windows by itself, and repeats no head."""
    batch, keys = m.shape(attention.query)[0], attention.keys(m)
    last = m.vouch(m.op.Range(*(size(m, n, Type.INT32) for n in (keys - 1, keys)), 1), (1,))
    return m.emit(
        "GroupQueryAttention",
        attention.query,
        *(join_heads(m, each) for each in (attention.key, attention.value)),
        *(attention.past or ()),
        seqlens_k=expand(m, last, (batch,)),
        total_sequence_length=size(m, keys, Type.INT32),
        domain=MICROSOFT,
        outputs=3,
        num_heads=attention.heads,
        kv_num_heads=attention.groups(m),
        scale=attention.scale,
        local_window_size=attention.mask and attention.mask.window,
        **settings,
    )


def _multi_head(m: Match, attention: Attention) -> Outputs:
    """Where heads share keys and values, the heads of a group become further queries."""
    attention = _after_rotary(m, attention)
    batch, queries, _ = m.shape(attention.query)
    heads, groups = attention.heads, attention.groups(m)
    each, key_size, value_size = (
        heads // groups,
        *(m.shape(v)[3] for v in (attention.key, attention.value)),
    )

    def regrouped(tensor: ir.Value, outer: int, inner: int, size: dims.Dim) -> ir.Value:
        split = reshape(m, tensor, (batch, queries, outer, inner, size))
        return transpose(m, split, (0, 1, 3, 2, 4))

    query, key, value, bias = attention.query, attention.key, attention.value, attention.bias
    if (mask := attention.mask) and not (mask.window or mask.padding):
        bias = bias if mask.causal and queries != 1 else None
    if each > 1:
        query = regrouped(query, groups, each, key_size)
        query = reshape(m, query, (batch, queries * each, groups * key_size))
    if bias is not None:
        bias = expand(m, bias, (*m.shape(bias)[:3], attention.keys(m)))
        bias = _repeated_rows(m, bias, queries, groups, each) if each > 1 else bias
    if attention.past is not None or _are_transposed_for_it(key, value):
        key, value = join_heads(m, key), join_heads(m, value)
    attended, *presents = m.emit(
        "MultiHeadAttention",
        query,
        key,
        value,
        attention_bias=bias,
        **dict(zip(("past_key", "past_value"), attention.past or ())),
        domain=MICROSOFT,
        outputs=3 if attention.past else 1,
        num_heads=groups,
        scale=attention.scale,
    )
    if each > 1:
        attended = regrouped(attended, each, groups, value_size)
    return reshape(m, attended, (batch, queries, heads * value_size)), *presents


def _multi_head_after_concat(m: Match, attention: Attention) -> Outputs | None:
    if attention.past is None:
        return None
    attention, presents = _after_concat(m, _after_rotary(m, attention))
    return *_multi_head(m, attention), *presents


def _are_transposed_for_it(*pair: ir.Value) -> bool:
    """Such keys and values go to the kernel as they were, since it transposes them itself."""
    alone = all(sole_reader(each) or not each.uses() for each in pair)
    return alone and any(count_transposes(view_chain(each)[1]) for each in pair)


def _repeated_rows(m: Match, bias: ir.Value, queries: dims.Dim, groups: int, each: int) -> ir.Value:
    batch, heads, rows, keys = m.shape(bias)
    if heads == rows == 1:
        return bias
    if heads == 1:
        spread, groups = reshape(m, bias, (batch, 1, rows, 1, keys)), 1
    else:
        spread = transpose(m, reshape(m, bias, (batch, groups, each, rows, keys)), (0, 1, 3, 2, 4))
    spread = expand(m, spread, (batch, groups, queries, each, keys))
    return reshape(m, spread, (batch, groups, queries * each, keys))


def _after_rotary(m: Match, attention: Attention) -> Attention:
    if (rotary := attention.rotary) is None:
        return attention
    groups = attention.groups(m)
    key = split_heads(m, rotary.turn(m, join_heads(m, attention.key), groups), groups)
    query = rotary.turn(m, attention.query, attention.heads)
    return dataclasses.replace(attention, query=query, key=key, rotary=None)


def _after_concat(m: Match, attention: Attention) -> tuple[Attention, Outputs]:
    if attention.past is None:
        return attention, ()
    new = attention.key, attention.value
    key, value = (m.op.Concat(*pair, axis=2) for pair in zip(attention.past, new))
    return dataclasses.replace(attention, key=key, value=value, past=None), (key, value)
