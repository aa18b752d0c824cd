from itertools import permutations

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.views import part_of
from fusions.graph import MICROSOFT, Array, array, operands, producer, sole_reader
from fusions.passes.operands import is_row
from fusions.rewrite import Match, Replacement, any_op, rule


@rule(any_op(f"{MICROSOFT}.MultiHeadAttention"))
def attention_bias_fusion(m: Match) -> Replacement:
    """Lets MultiHeadAttention add the biases of Q, K and V, since it has to copy them anyway."""
    node = m.site()
    if node.has("bias") or not node.has("value") or not node.result("qk"):
        return None
    if node.has("past_key") and node.length("key", 1) == 1:
        return None  # `OneTokenAttention` may yet give it a kernel that copies nothing.
    given = [node.value(name) for name in ("query", "key", "value")]
    found = {value: _unbiased(m, value) for value in given if len(m.shape(value)) == 3}
    width = node.length("query", 2)
    widths = dims.static((width, width, m.shape(m.output)[2]))
    if not any(found.values()) or widths is None:
        return None
    unbiased, biases = zip(
        *(
            found.get(value) or (value, np.zeros(width, node.dtype().numpy()))
            for value, width in zip(given, widths)
        )
    )
    return dict(zip(m.root.outputs, m.copy_all(m.root, *unbiased, bias=np.concatenate(biases))))


def _unbiased(m: Match, value: ir.Value) -> tuple[ir.Value, Array] | None:
    """Take the bias out of a value, or out of a whole that is split only for this kernel."""
    if (split := producer(value, "Split")) is None:
        return without_bias(m, value)
    part = part_of(value, m.facts)
    if part is None or part.axis != 2 or any(sole_reader(v) is not m.root for v in split.outputs):
        return None
    if (found := without_bias(m, part.source)) is None:
        return None
    m.include(split)
    whole, bias = found
    piece = m.copy_all(split, whole)[split.outputs.index(value)]
    return piece, bias[part.start : part.start + part.length]


def without_bias(m: Match, total: ir.Value) -> tuple[ir.Value, Array] | None:
    add = producer(total, "Add")
    if add is None or sole_reader(total) is None:
        return None
    for source, bias in permutations(operands(add)):
        if (content := array(bias)) is not None and is_row(m, bias, source):
            m.include(add)
            return source, content.ravel()
    return None
