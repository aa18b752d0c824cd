"""Some models pad their heads with zeros, for the sake of other runtimes' kernels."""

import dataclasses

import onnx_ir as ir

from fusions.analysis.operators import VIEWS
from fusions.analysis.views import part_of, permutation, view_chain
from fusions.graph import kind, operands, producer
from fusions.passes.attention.operator import Attention, recognized
from fusions.passes.operands import pads_with_zeros
from fusions.rewrite import Match, Replacement, op
from fusions.rewrite.reshaping import reshape

cut = op.Slice(op.Reshape(recognized, ...), ...)


def narrower_keys(m: Match, attention: Attention) -> Attention | None:
    """Zeros add nothing to a score."""
    if attention.past is not None or attention.rotary is not None:
        return None
    batch, queries, _ = m.shape(attention.query)
    padded = m.shape(attention.key)[3]
    by_head = reshape(m, attention.query, (batch, queries, attention.heads, padded))
    query, key = _unpadded(m, by_head), _unpadded(m, attention.key)
    if not (query and key) or (size := m.shape(key)[3]) != m.shape(query)[3]:
        return None
    query = reshape(m, query, (batch, queries, attention.heads * size))
    return dataclasses.replace(attention, query=query, key=key)


def narrower_values(m: Match) -> Replacement:
    """The zeros of the values are cut off again."""
    attention, part = Attention.of(m), part_of(m.output, m.facts)
    if attention.past is not None or not part or not (value := _unpadded(m, attention.value)):
        return None
    batch, queries, _ = m.shape(attention.query)
    shape = batch, queries, attention.heads, m.shape(value)[3]
    is_by_head = m.shape(part.source) == (*shape[:3], m.shape(attention.value)[3])
    if not is_by_head or part[2:] != (3, 0, shape[3], 1):
        return None
    return reshape(m, dataclasses.replace(attention, value=value).build(m)[0], shape)


def _unpadded(m: Match, value: ir.Value) -> ir.Value | None:
    """Return a value without the zeros at the end of each row, if only views come after the Pad."""
    source, views = view_chain(value, VIEWS)
    if (pad := producer(source, "Pad")) is None:
        return None
    site = m.site(pad)
    *others, extra = site.numbers("pads") or (0,)
    if not pads_with_zeros(site) or site.has("axes") or any(others) or extra < 1:
        return None
    result, size = operands(pad)[0], m.shape(pad.inputs[0])[-1]
    if m.shape(value)[-1] != size + extra:
        return None
    for node in (each for each in views if kind(each) == "Transpose"):
        *rows, last = m.shape(node.inputs[0])
        if last != size + extra or permutation(node, m.facts)[-1] != len(rows):
            return None
        result = m.copy(node, reshape(m, result, (*rows, size)))
    return reshape(m, result, (*m.shape(value)[:-1], size))
