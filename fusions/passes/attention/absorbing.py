"""Move into the internal operator what a model does to its operands beforehand."""

import dataclasses

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Shape
from fusions.analysis.masks import mask_of
from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import layout_of, view_chain
from fusions.graph import MICROSOFT, attribute, operands, producer, sole_reader
from fusions.passes.attention.heads import split_heads
from fusions.passes.attention.operator import Attention, Rotary
from fusions.passes.attention.padded_heads import narrower_keys
from fusions.passes.attention.scores import Step, steps_into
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
    richer = narrower_keys(m, attention) or _rotary(m, attention) or _mask(m, attention)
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
    grown = [axis for axis, length in enumerate(before) if length != after[axis]]
    if len(grown) != 1 or before[axis := grown[0]] != 1:
        return None
    groups = dims.divide(heads, after[axis])
    if not isinstance(groups, int) or dims.product(after[axis + 1 :]) != dims.product(matrix):
        return None
    return reshape(m, source, (batch, groups, *matrix))


def _cache(m: Match, attention: Attention) -> Replacement:
    """Keys and values that are appended to a past become the operator's past and present."""
    presents = [view_chain(each, RESHAPES)[0] for each in (attention.key, attention.value)]
    keys, values = map(_appended, presents)
    if keys is None or values is None:
        return None
    (past_key, key), (past_value, value) = keys, values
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


def _appended(present: ir.Value) -> list[ir.Value] | None:
    """Return the past and the new tokens, if a value joins two tensors along that axis."""
    join = producer(present, "Concat")
    if join is None or len(join.inputs) != 2 or attribute(join, "axis") not in (2, -2):
        return None
    return operands(join)


def _rotary(m: Match, attention: Attention) -> Attention | None:
    """Queries and new keys that are turned by the same tables."""
    turned, views = view_chain(attention.key)
    scaling = next((s for s in steps_into(attention.query, "Mul") if (s.factor or 2) < 1), None)
    query = producer(scaling.source if scaling else attention.query, _ROTARY)
    key = producer(turned, _ROTARY)
    if attention.rotary is not None or query is None or key is None:
        return None
    if not all(sole_reader(each.outputs[0]) for each in (query, key, *views)):
        return None
    rotary, groups = Rotary.of(m.site(query)), attention.groups(m)
    if rotary != Rotary.of(m.site(key)):
        return None
    if (attribute(query, "num_heads"), attribute(key, "num_heads")) != (attention.heads, groups):
        return None
    if (split := _as_keys(m, operands(key)[0], views, m.shape(attention.key))) is None:
        return None
    plain = _scaled(m, operands(query)[0], scaling) if scaling else operands(query)[0]
    return dataclasses.replace(attention, query=plain, key=split, rotary=rotary)


def _as_keys(m: Match, source: ir.Value, views: list[ir.Node], shape: Shape) -> ir.Value | None:
    """Return what a RotaryEmbedding reads with its heads split, if the views do just that."""
    if m.shape(source) == shape and not views:
        return source
    if len(m.shape(source)) != 3 or not views:
        return None
    split = split_heads(m, source, dims.number(shape[1]))
    same_order = layout_of(views, m.facts) == layout_of(view_chain(split)[1], m.facts)
    return split if m.shape(split) == shape and same_order else None


def _scaled(m: Match, value: ir.Value, scaling: Step) -> ir.Value:
    """Scale right behind the projection or the norm, whose weights can take the factor."""
    source = view_chain(value, RESHAPES)[0]
    return reshape(m, m.op.Mul(source, reshape(m, scaling.other, ())), m.shape(value))


def _mask(m: Match, attention: Attention) -> Attention | None:
    if attention.bias is None or attention.mask is not None:
        return None
    batch, queries, _ = m.shape(attention.query)
    mask = mask_of(m.facts, attention.bias, (batch, attention.heads, queries, attention.keys(m)))
    return None if mask is None else dataclasses.replace(attention, mask=mask)
