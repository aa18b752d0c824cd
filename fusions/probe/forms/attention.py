"""Attention, and rotary embedding."""

from typing import Any

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft, Operand
from fusions.probe.forms.table import form
from fusions.providers.hazard import fused

_HEAD_SIZES = (8, 16, 4, 32, 64, 6, 3, 24, 80, 128)


def _bias(d: Draft, batch: int, heads: int, queries: int, keys: int) -> Operand | None:
    if not d.dice.chance(0.4):
        return None
    return d.data([d.dice.pick(batch, 1), d.dice.pick(heads, 1), queries, keys])


@form(fused("MultiHeadAttention"), variety=8)
def _multi_head(d: Draft) -> Case:
    dice = d.dice
    batch, heads, size, queries = (
        min(d.rows(3), 3),
        d.length(4),
        dice.among(_HEAD_SIZES),
        d.length(65),
    )
    keys = d.length(65) if dice.chance(0.4) else queries
    value_size = dice.among(_HEAD_SIZES) if dice.chance(0.15) else size
    is_split = value_size == size and dice.chance(0.2)
    past = dice.pick(0, d.length(65)) if not is_split and dice.chance(0.4) else None
    total, extras = keys + (past or 0), dict[str, Any]()
    if past is not None:
        extras["past_key"] = d.data([batch, heads, past, size])
        extras["past_value"] = d.data([batch, heads, past, value_size])
    if not is_split and dice.chance(0.3):
        extras["bias"] = d.weight([heads * (2 * size + value_size)])
    if dice.chance(0.1):
        extras["key_padding_mask"] = d.integers([batch], 1, total, Type.INT32)
    pair = (
        [batch, heads, keys, n] if is_split else [batch, keys, heads * n]
        for n in (size, value_size)
    )
    return d.node(
        d.data([batch, queries, heads * size]),
        *map(d.data, pair),
        attention_bias=_bias(d, batch, heads, queries, total),
        outputs=3 if past is not None or (not is_split and dice.chance(0.2)) else 1,
        num_heads=heads,
        scale=dice.pick(None, 0.25, 1.0),
        unidirectional=dice.maybe(1, 0.3) if keys == queries else None,
        **extras,
    )


@form(fused("Attention"), variety=3)
def _packed(d: Draft) -> Case:
    batch, heads, tokens, width = d.length(3), d.length(4), d.length(65), d.length(33)
    size = d.dice.among(_HEAD_SIZES)
    widths = [heads * size, heads * size, heads * d.dice.pick(size, size, 8)]
    return d.node(
        d.data([batch, tokens, width]),
        d.weight([width, sum(widths)], -0.3, 0.3),
        d.weight([sum(widths)]),
        attention_bias=_bias(d, batch, heads, tokens, tokens),
        num_heads=heads,
        qkv_hidden_sizes=widths if len(set(widths)) > 1 else None,
        scale=d.dice.maybe(0.25),
        unidirectional=d.dice.maybe(1, 0.3),
    )


@form(fused("GroupQueryAttention"), variety=10)
def _group_query(d: Draft) -> Case:
    dice = d.dice
    groups, size = d.length(3), dice.pick(16, 8, 32, 64, 24, 128)
    heads, queries = groups * dice.between(1, 3), 1 if dice.chance(0.3) else d.length(65)
    past = d.length(129) if dice.chance(0.6) else 0
    batch = 1 if past and queries > 1 else d.length(3)
    total = past + queries
    extras: dict[str, Any] = {}
    if past or not dice.chance(0.2):
        extras = {name: d.data([batch, groups, past, size]) for name in ("past_key", "past_value")}
    if size % 16 == 0 and dice.chance(0.4):
        table = [total + 3, dice.pick(size // 2, 8)]
        extras |= {name: d.weight(table) for name in ("cos_cache", "sin_cache")}
        extras |= {"do_rotary": 1, "rotary_interleaved": dice.maybe(1, 0.3)}
    if dice.chance(0.4):
        extras["attention_bias"] = _bias(d, batch, heads, queries, total)
    widths = [heads + 2 * groups] if dice.chance(0.3) else [heads, groups, groups]
    return d.node(
        *(d.data([batch, queries, count * size]) for count in widths),
        seqlens_k=d.given([total - 1] * batch, Type.INT32, is_constant=False),
        total_sequence_length=d.given(total, Type.INT32, is_constant=False),
        head_sink=d.weight([heads]) if dice.chance(0.1) else None,
        outputs=3,
        num_heads=heads,
        kv_num_heads=groups,
        scale=dice.pick(None, 0.25, 1.0),
        local_window_size=d.length(17) if dice.chance(0.2) else None,
        softcap=dice.maybe(2.0, 0.08),
        smooth_softmax=dice.maybe(1, 0.08),
        **extras,
    )


@form("RotaryEmbedding", fused("RotaryEmbedding"), fused("MRotaryEmbedding"), variety=3)
def _rotary(d: Draft) -> Case:
    dice, is_standard = d.dice, not d.takes("scale")
    batch, heads, tokens, half = d.length(3), d.length(4), d.length(33), d.length(33)
    turned = d.length(half) if dice.chance(0.3) else None
    is_split = dice.chance()
    table, rows = [tokens + 5, turned or half], None
    if d.op == "MRotaryEmbedding":
        rows = d.integers([3, batch, tokens], 0, tokens + 4)
    elif not dice.chance(0.3):
        rows = d.integers([batch, tokens], 0, tokens + 4)
    elif is_standard:
        table = [batch, tokens, table[1]]
    else:
        rows = d.integers([1], 0, 5)
    third = table[-1] // 3
    return d.node(
        d.data([batch, heads, tokens, 2 * half] if is_split else [batch, tokens, heads * 2 * half]),
        position_ids=rows,
        cos_cache=d.weight(table),
        sin_cache=d.weight(table),
        interleaved=dice.maybe(1),
        num_heads=heads if turned or is_standard or dice.chance() else None,
        rotary_embedding_dim=turned and 2 * turned,
        mrope_section=[table[-1] - 2 * third, third, third],
        mrope_layout=dice.maybe(1),
    )
