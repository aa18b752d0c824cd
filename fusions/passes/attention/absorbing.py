"""Move into the internal operator what a model does to its operands beforehand."""

import dataclasses

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.masks import mask_of
from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import layout_of, view_chain
from fusions.graph import MICROSOFT, attribute, operands, producer, sole_reader
from fusions.passes.attention.heads import split_heads
from fusions.passes.attention.operator import Attention, Rotary
from fusions.rewrite import Match, Replacement
from fusions.rewrite.reshaping import reshape

_ROTARY = f"{MICROSOFT}.RotaryEmbedding"


def absorb(m: Match) -> Replacement:
    """Take in one more thing. They come in the order in which a model's graph is walked back."""
    attention = Attention.of(m)
    if attention.past is None and attention.rotary is None:
        if (grouped := _grouped_heads(m, attention)) is not None:
            return grouped.build(m)[0]
        if (found := _cache(m, attention)) is not None:
            return found
    richer = _rotary(m, attention) or _mask(m, attention)
    return None if richer is None else dict(zip(m.root.outputs, richer.build(m)))


def _grouped_heads(m: Match, attention: Attention) -> Attention | None:
    key, value = _unrepeated(m, attention.key), _unrepeated(m, attention.value)
    if key is None or value is None or m.shape(key)[1] != m.shape(value)[1]:
        return None
    return dataclasses.replace(attention, key=key, value=value)


def _unrepeated(m: Match, value: ir.Value) -> ir.Value | None:
    """Return the tensor of which `value` repeats each head several times in a row."""
    repeated, _ = view_chain(value, RESHAPES)
    node = producer(repeated, "Expand", "Tile")
    if node is None:
        return None
    batch, heads, *matrix = m.shape(value)
    source, after = operands(node)[0], m.shape(repeated)
    before = (1,) * (len(after) - len(m.shape(source))) + m.shape(source)
    grown = [axis for axis, pair in enumerate(zip(before, after)) if pair[0] != pair[1]]
    if len(grown) != 1 or before[grown[0]] != 1:
        return None
    groups = dims.divide(heads, after[grown[0]])
    if not isinstance(groups, int) or dims.product(after[grown[0] + 1 :]) != dims.product(matrix):
        return None
    return reshape(m, source, (batch, groups, *matrix))


def _cache(m: Match, attention: Attention) -> Replacement:
    """Keys and values that are appended to a past become the operator's past and present."""
    presents = [view_chain(each, RESHAPES)[0] for each in (attention.key, attention.value)]
    joins = [producer(each, "Concat") for each in presents]
    if not all(j and len(j.inputs) == 2 and attribute(j, "axis") in (2, -2) for j in joins):
        return None
    (past_key, key), (past_value, value) = (operands(join) for join in filter(None, joins))
    shape = m.shape(attention.key)
    if {m.shape(each) for each in presents} != {shape} or presents[0] is presents[1]:
        return None
    shapes = m.shape(past_key), m.shape(key)
    if (m.shape(past_value), m.shape(value)) != shapes:
        return None
    if any(each[:2] != shape[:2] or each[3] != shape[3] for each in shapes):
        return None
    cached = dataclasses.replace(attention, key=key, value=value, past=(past_key, past_value))
    return dict(zip((m.output, *presents), cached.build(m)))


def _rotary(m: Match, attention: Attention) -> Attention | None:
    """Queries and new keys that are turned by the same tables."""
    turned, views = view_chain(attention.key)
    nodes = [producer(each, _ROTARY) for each in (attention.query, turned)]
    if attention.rotary is not None or not (nodes[0] and nodes[1] and views):
        return None
    query, key = nodes[0], nodes[1]
    if not all(sole_reader(each.outputs[0]) for each in (query, key, *views)):
        return None
    found = [Rotary.of(m.site(each)) for each in (query, key)]
    groups = attention.groups(m)
    heads = [attribute(each, "num_heads") for each in (query, key)]
    if found[0] != found[1] or heads != [attention.heads, groups] or len(m.shape(turned)) != 3:
        return None
    split = split_heads(m, operands(key)[0], groups)
    moved = view_chain(split)[1]
    if m.shape(split) != m.shape(attention.key) or layout_of(views, m.facts) != layout_of(
        moved, m.facts
    ):
        return None
    return dataclasses.replace(attention, query=operands(query)[0], key=split, rotary=found[0])


def _mask(m: Match, attention: Attention) -> Attention | None:
    if attention.bias is None or attention.mask is not None:
        return None
    batch, queries, _ = m.shape(attention.query)
    mask = mask_of(m.facts, attention.bias, (batch, attention.heads, queries, attention.keys(m)))
    return mask and dataclasses.replace(attention, mask=mask)
