import dataclasses

import numpy as np
import onnx_ir as ir

from fusions.analysis.views import part_of
from fusions.graph import Array, array, operands, producer, result, sole_reader
from fusions.passes.attention.kernel import Attention, fused
from fusions.passes.operands import is_row
from fusions.rewrite import Match, Replacement, Stage, rule


@rule(fused, stage=Stage.MERGE)
def attention_bias_fusion(m: Match) -> Replacement:
    """Hand the biases of Q, K and V to a MultiHeadAttention that transposes them anyway."""
    attention = Attention.of(m)
    if attention is None or not result(m.root, 3):
        return None
    given = attention.query, attention.key, attention.value
    found = [_unbiased(m, each) if len(m.shape(each)) == 3 else None for each in given]
    if not any(found):
        return None
    value_width = m.shape(m.output)[2]
    widths = (m.shape(attention.query)[2], m.shape(attention.query)[2], value_width)
    dtype = m.dtype(m.output).numpy()
    query, key, value = (new[0] if new else old for new, old in zip(found, given))
    parts = [
        new[1] if new else np.zeros(m.fixed(width, "width"), dtype)
        for new, width in zip(found, widths)
    ]
    bias = m.constant(np.concatenate(parts))
    biased = dataclasses.replace(attention, query=query, key=key, value=value, projection_bias=bias)
    return dict(zip(m.root.outputs[: 3 if attention.past else 1], biased.build(m)))


def _unbiased(m: Match, value: ir.Value) -> tuple[ir.Value, Array] | None:
    """Take the bias out of a value, or out of a whole that is split only for this kernel."""
    split = producer(value, "Split")
    part = part_of(value, m.facts) if split else None
    if split and not (
        part and part.axis == 2 and all(sole_reader(v) is m.root for v in split.outputs)
    ):
        return None
    total = operands(split)[0] if split else value
    add = producer(total, "Add")
    if add is None or sole_reader(total) is None:
        return None
    for source, bias in (operands(add), operands(add)[::-1]):
        if (content := array(bias)) is not None and is_row(m, bias, source):
            m.include(*filter(None, (add, split)))
            if split and part:
                piece = m.copy_all(split, source)[value.index() or 0]
                return piece, content.ravel()[part.start : part.start + part.length]
            return source, content.ravel()
    return None
