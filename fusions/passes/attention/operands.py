"""Move into MultiHeadAttention what a model does to its keys and values beforehand."""

import dataclasses

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import count_transposes, view_chain
from fusions.graph import attribute, operands, producer, sole_reader
from fusions.passes.attention.core import attention_fusion
from fusions.passes.attention.kernel import Attention, fused, join_heads
from fusions.rewrite import Match, Replacement
from fusions.rewrite.reshaping import expand, reshape, transpose


def _with_split_heads(m: Match) -> Attention | None:
    attention = Attention.of(m)
    if attention is None or attention.past:
        return None
    if {len(m.shape(attention.key)), len(m.shape(attention.value))} != {4}:
        return None
    return attention


@attention_fusion.rule(fused)
def _grouped_heads(m: Match) -> Replacement:
    """Where heads share keys and values, the kernel gets those unrepeated, and the heads of each
    group as further queries."""
    attention = _with_split_heads(m)
    key = attention and _unrepeated(m, attention.key)
    value = attention and _unrepeated(m, attention.value)
    if not (attention and key and value) or m.shape(key)[1] != m.shape(value)[1]:
        return None
    batch, queries, _ = m.shape(attention.query)
    groups = m.fixed(m.shape(key)[1], "number of heads")
    each = attention.heads // groups

    def regroup(tensor: ir.Value, outer: int, inner: int, size: dims.Dim) -> ir.Value:
        split = reshape(m, tensor, (batch, queries, outer, inner, size))
        return transpose(m, split, (0, 1, 3, 2, 4))

    size, value_size = m.shape(key)[3], m.shape(value)[3]
    query = regroup(attention.query, groups, each, size)
    query = reshape(m, query, (batch, queries * each, groups * size))
    bias = attention.bias and _repeated_rows(m, attention.bias, groups, each)
    result = Attention(query, key, value, groups, attention.scale, bias).build(m)[0]
    return reshape(m, regroup(result, each, groups, value_size), m.shape(m.output))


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


def _repeated_rows(m: Match, bias: ir.Value, groups: int, each: int) -> ir.Value:
    batch, heads, queries, keys = m.shape(bias)
    if heads == 1:
        rows = reshape(m, bias, (batch, 1, queries, 1, keys))
        rows, groups = expand(m, rows, (batch, 1, queries, each, keys)), 1
    else:
        rows = reshape(m, bias, (batch, groups, each, queries, keys))
        rows = transpose(m, rows, (0, 1, 3, 2, 4))
    return reshape(m, rows, (batch, groups, queries * each, keys))


@attention_fusion.rule(fused)
def _cache(m: Match) -> Replacement:
    """Keys and values that are appended to a past become the kernel's past and present."""
    attention = _with_split_heads(m)
    if attention is None:
        return None
    presents = [view_chain(each, RESHAPES)[0] for each in (attention.key, attention.value)]
    joins = [producer(each, "Concat") for each in presents]
    if not all(j and len(j.inputs) == 2 and attribute(j, "axis") in (2, -2) for j in joins):
        return None
    (past_key, key), (past_value, value) = (operands(join) for join in filter(None, joins))
    shape = m.shape(attention.key)
    if {m.shape(each) for each in presents} != {shape} or presents[0] is presents[1]:
        return None
    shapes = m.shape(past_key), m.shape(key)
    if (m.shape(past_value), m.shape(value)) != shapes or dims.divide(shape[3], 4) is None:
        return None
    if any(each[:2] != shape[:2] or each[3] != shape[3] for each in shapes):
        return None
    cached = dataclasses.replace(
        attention, key=join_heads(m, key), value=join_heads(m, value), past=(past_key, past_value)
    )
    return dict(zip((m.output, *presents), cached.build(m)))


@attention_fusion.rule(fused)
def _joined_heads(m: Match) -> Replacement:
    """Keys and values that are transposed only for the kernel go to it untransposed."""
    attention = _with_split_heads(m)
    if attention is None:
        return None
    pair = attention.key, attention.value
    if not all(map(sole_reader, pair)) or not any(count_transposes(view_chain(v)[1]) for v in pair):
        return None
    key, value = (join_heads(m, each) for each in pair)
    return dataclasses.replace(attention, key=key, value=value).build(m)[0]
