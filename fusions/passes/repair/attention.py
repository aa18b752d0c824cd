"""Other forms of a MultiHeadAttention."""

import numpy as np

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.graph import is_used
from fusions.passes.attention.heads import join_heads
from fusions.passes.repair.pieces import Outputs, cropped, padded
from fusions.rewrite import Match
from fusions.rewrite.reshaping import expand, reshape

_PADDING = 4
"""The kernels work on vectors of four."""


def full_bias(m: Match, node: Site) -> Outputs:
    return _with_bias(m, node, node.length("query", 0), node.count("num_heads"))


def bias_rows(m: Match, node: Site) -> Outputs:
    return _with_bias(m, node, *node.shape("attention_bias", rank=4)[:2])


def _with_bias(m: Match, node: Site, batch: Dim, heads: Dim) -> Outputs:
    shape = batch, heads, node.length("query", 1), node.length("attention_bias", 3)
    return m.copy_all(node.node, attention_bias=expand(m, node.value("attention_bias"), shape))


def raised_mask(m: Match, node: Site) -> Outputs:
    raised = m.op.Mul(node.value("attention_bias"), 1 - 2**-22)
    return m.copy_all(node.node, attention_bias=raised)


def scaled_query(m: Match, node: Site) -> Outputs:
    if node.has("bias"):
        return None
    return m.copy_all(node.node, m.op.Mul(node.value("query"), node.attribute("scale")), scale=1.0)


def joined_heads(m: Match, node: Site) -> Outputs:
    if node.has("bias"):
        return None
    return m.copy_all(
        node.node, **{name: join_heads(m, node.value(name)) for name in ("key", "value")}
    )


def cpu_only(m: Match, node: Site) -> Outputs:
    """One such node is enough: the other attentions of the model are then never reached there."""
    if m.target.is_device:
        return None
    keys = node.length("key", -2) + (node.length("past_key", 2) if node.has("past_key") else 0)
    ones = expand(m, m.constant(np.ones((1, 1), np.int32)), (node.length("query", 0), keys))
    return m.copy_all(node.node, key_padding_mask=ones)


def scores_output(m: Match, node: Site) -> Outputs:
    present = [bool(value.name) for value in node.node.outputs]
    usual = [*present, False, False][:3]
    return m.copy_all(node.node, outputs=[*usual, True])[: len(present)]


def spare_query(m: Match, node: Site) -> Outputs:
    rows = {"query": padded(m, node.value("query"), {1: (0, 1)})}
    if node.has("attention_bias"):
        rows["attention_bias"] = padded(m, node.value("attention_bias"), {2: (0, 1)})
    attended, *others = m.copy_all(node.node, **rows)
    return [cropped(m, attended, {1: (0, 1)}), *others]


def wider_values(m: Match, node: Site) -> Outputs:
    if node.has("bias") or node.has("past_key") or any(map(is_used, node.node.outputs[1:])):
        return None
    key, value = (node.value(name) for name in ("key", "value"))
    if len(m.shape(key)) == 4:
        key, value = join_heads(m, key), join_heads(m, value)
    (batch, keys, width), heads = m.shape(value), node.count("num_heads")
    size, queries = dims.number(dims.divide(width, heads)), node.length("query", 1)
    padded = m.op.Pad(reshape(m, value, (batch, keys, heads, size)), pads=[0] * 7 + [_PADDING])
    padded = reshape(m, padded, (batch, keys, heads * (size + _PADDING)))
    wide = m.copy(node.node, key=key, value=padded, outputs=1)
    wide = reshape(m, wide, (batch, queries, heads, size + _PADDING))
    return [
        reshape(m, m.op.Slice(wide, starts=[0], ends=[size], axes=[3]), (batch, queries, width))
    ]
