import dataclasses

import numpy as np
import onnx_ir as ir

from fusions.analysis.fact import Site
from fusions.analysis.masks import mask_of
from fusions.analysis.operators import GQA, MHA
from fusions.graph import array, kind, result
from fusions.passes.attention import foreign, kernels
from fusions.passes.attention.operator import Attention
from fusions.rewrite import Match, Replacement, any_op, rule
from fusions.rewrite.reshaping import reshape, transpose


def has_idle_sink(node: Site) -> bool:
    sink = array(node.operand("head_sink")) if kind(node.node) == GQA else None
    return sink is not None and bool(np.isneginf(sink).all())


@rule(any_op(MHA, where=lambda node, _: result(node, 3)))
def one_token_attention(m: Match) -> Replacement:
    """Gives the flash kernel back to an attention that was kept off it, once it has turned out to
    have a single query token. For that the kernel is right on every adapter."""
    site = m.site()
    if site.length("key" if site.has("past_key") else "query", 1) != 1:
        return None
    attention = foreign.of_multi_head(m)
    if (grouped := _queries_as_heads(m, attention)) is None:
        return None
    if any(result(node, 3) for node in m.needed_by(kernels.fused(m, grouped)) if kind(node) == MHA):
        return None
    attended, *presents = grouped.build(m)
    batch, queries, _ = m.shape(attention.query)
    by_head = (batch, 1, attention.heads, queries, m.shape(attention.value)[3])
    attended = reshape(m, _swapped(m, reshape(m, attended, by_head)), m.shape(m.output))
    return dict(zip(m.root.outputs, (attended, *presents)))


@one_token_attention.rule(any_op(GQA))
def _without_sink(m: Match) -> Replacement:
    if not has_idle_sink(m.site()) or m.site().length("query", 1) != 1:
        return None
    return dict(zip(m.root.outputs, m.copy_all(m.root, head_sink=None, smooth_softmax=None)))


def _queries_as_heads(m: Match, attention: Attention) -> Attention | None:
    """Queries of which none sees other keys than the rest are the heads of a group."""
    batch, queries, width = m.shape(attention.query)
    _, groups, _, size = m.shape(attention.key)
    if queries == 1:
        return attention
    bias, scores = attention.bias, (batch, groups, 1, attention.keys(m))
    mask = None if bias is None else mask_of(m.facts, bias, scores)
    if not isinstance(queries, int) or (bias is not None and mask is None):
        return None
    query = _swapped(m, reshape(m, attention.query, (batch, 1, queries, groups, size)))
    return dataclasses.replace(
        attention,
        query=reshape(m, query, (batch, 1, queries * width)),
        heads=attention.heads * queries,
        bias=bias and m.op.Slice(bias, [0, 0], [1, 1], [1, 2]),
        mask=mask,
    )


def _swapped(m: Match, value: ir.Value) -> ir.Value:
    return transpose(m, value, (0, 1, 3, 2, 4))
