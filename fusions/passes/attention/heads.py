"""The two layouts of queries, keys and values."""

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.rewrite import Match
from fusions.rewrite.reshaping import expand, reshape, transpose


def join_heads(m: Match, value: ir.Value) -> ir.Value:
    """[batch, heads, tokens, size] -> [batch, tokens, heads * size]"""
    batch, heads, tokens, size = m.shape(value)
    return reshape(m, transpose(m, value, (0, 2, 1, 3)), (batch, tokens, heads * size))


def split_heads(m: Match, value: ir.Value, heads: int) -> ir.Value:
    """[batch, tokens, heads * size] -> [batch, heads, tokens, size]"""
    batch, tokens, width = m.shape(value, rank=3)
    size = m.fixed(dims.divide(width, heads), "head size")
    return transpose(m, reshape(m, value, (batch, tokens, heads, size)), (0, 2, 1, 3))


def repeat_heads(m: Match, value: ir.Value, heads: Dim) -> ir.Value:
    """Give each head its own copy of the keys or values that its group shares."""
    batch, groups, *matrix = m.shape(value, rank=4)
    if groups == heads:
        return value
    each = m.fixed(dims.divide(heads, groups), "number of heads in a group")
    spread = expand(m, m.op.Unsqueeze(value, axes=[2]), (batch, groups, each, *matrix))
    return reshape(m, spread, (batch, heads, *matrix))
