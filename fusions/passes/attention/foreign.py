"""Other tools' fused attention, read as the internal operator."""

from collections.abc import Sequence

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Unknowable
from fusions.analysis.fact import Site
from fusions.graph import Type, is_used
from fusions.passes.attention.heads import split_heads
from fusions.passes.attention.operator import Attention
from fusions.passes.attention.softmax import causal_bias, hiding
from fusions.providers.exposure import stopping
from fusions.providers.hazard import EMPTY
from fusions.rewrite import Match, Replacement
from fusions.rewrite.lengths import size
from fusions.rewrite.reshaping import reshape


def packed(m: Match) -> Replacement:
    """com.microsoft.Attention, which holds its projections."""
    node = m.site()
    plain = not (node.has("past") or node.result("present") or node.attribute("do_rotary"))
    m.require(plain, "it has a past, or applies rotary embedding")
    third = dims.divide(node.length("weights", 1), 3)
    widths = node.attribute("qkv_hidden_sizes") or [dims.number(third)] * 3
    projected = m.op.MatMul(m.input(0), m.input(1))
    if (bias := node.operand("bias")) is not None:
        projected = m.op.Add(projected, bias)
    query, *pair = m.emit("Split", projected, outputs=3, axis=2, split=widths)
    key, value = (split_heads(m, each, node.count("num_heads")) for each in pair)
    return _replacement(m, _read(m, node, (query, key, value), node.operand("mask_index"), None))


def multi_head(m: Match) -> Replacement:
    return _replacement(m, of_multi_head(m))


def _replacement(m: Match, attention: Attention) -> Replacement:
    m.excuses.add(stopping(EMPTY))  # No GPU takes a fused attention without elements.
    attended, *presents = attention.build(m)
    return dict(zip(m.root.outputs, (attended, *(presents or (attention.key, attention.value)))))


def of_multi_head(m: Match) -> Attention:
    node = m.site()
    past_key, past_value = node.operand("past_key"), node.operand("past_value")
    past = (past_key, past_value) if past_key and past_value else None
    plain = (
        node.has("value")
        and not any(m.root.inputs[8:])
        and not any(map(is_used, m.root.outputs[3:]))
    )
    m.require(plain, "its inputs are packed or shared, or its scores are read")
    given = [m.input(index) for index in range(3)]
    if (bias := node.operand("bias")) is not None:
        given = _biased(m, given, bias)
    heads = node.count("num_heads")
    key, value = (v if len(m.shape(v)) == 4 else split_heads(m, v, heads) for v in given[1:])
    if len(m.shape(given[1])) == 4 or not node.result("present_value"):
        past = None  # The CPU's kernel ignores it then.
    return _read(m, node, (given[0], key, value), node.operand("key_padding_mask"), past)


def _biased(m: Match, given: list[ir.Value], bias: ir.Value) -> list[ir.Value]:
    """Keys and values that come with their heads split have their bias already."""
    width = dims.number(m.shape(given[0], rank=3)[2])
    ends = [0, width, 2 * width, dims.number(m.shape(bias, rank=1)[0])]
    return [
        value
        if len(m.shape(value)) == 4
        else m.op.Add(value, m.op.Slice(bias, starts=[a], ends=[b]))
        for value, a, b in zip(given, ends, ends[1:])
    ]


def _read(
    m: Match,
    node: Site,
    operands: Sequence[ir.Value],
    mask: ir.Value | None,
    past: tuple[ir.Value, ir.Value] | None,
) -> Attention:
    query, key, value = operands
    batch, _, new, width = m.shape(key, rank=4)
    queries, before = m.shape(query, rank=3)[1], m.shape(past[0], rank=4)[2] if past else 0
    terms = [node.operand("attention_bias")]
    hidden = node.attribute("mask_filter_value", -1e4)
    if mask is not None:
        visible = _visible(m, mask, batch, before + new)
        terms.append(m.op.Where(visible, m.constant(0.0, m.dtype(key)), hidden))
    if node.attribute("unidirectional"):
        m.require(mask is None and new == queries, "it is causal and has a mask, or further keys")
        terms.append(
            causal_bias(m, before, queries, new + before, m.dtype(key), hiding(m.dtype(key)))
        )
    bias = None
    for term in filter(None, terms):
        bias = term if bias is None else m.op.Add(bias, term)
    scale = node.attribute("scale") or dims.number(width) ** -0.5
    return Attention(query, key, value, node.count("num_heads"), scale, bias, past=past)


def _visible(m: Match, mask: ir.Value, batch: Dim, keys: Dim) -> ir.Value:
    """Read a padding mask that is given as flags or as lengths."""
    shape = m.shape(mask)
    if shape == (batch,):
        positions = m.op.Range(0, size(m, keys, Type.INT32), 1)
        visible = m.op.Less(positions, m.op.Unsqueeze(mask, axes=[1]))
    else:
        if len(shape) not in (2, 3):
            raise Unknowable
        visible = m.op.Greater(mask, 0)
    first, *rows, last = m.shape(visible)
    return reshape(m, visible, (first, 1, *(rows or [1]), last))
