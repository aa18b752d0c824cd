import numpy as np
import onnx_ir as ir

from fusions.analysis.views import part_of
from fusions.graph import MICROSOFT, Array, array, operands, producer, sole_reader
from fusions.passes.operands import is_row
from fusions.rewrite import Match, Replacement, any_op, rule


@rule(any_op(f"{MICROSOFT}.MultiHeadAttention"))
def attention_bias_fusion(m: Match) -> Replacement:
    """Hand the biases of Q, K and V to a MultiHeadAttention that transposes them anyway."""
    node = m.site()
    if node.has("bias") or not node.has("value") or not node.result("qk"):
        return None
    given = [m.input(index) for index in range(3)]
    found = [_unbiased(m, each) if len(m.shape(each)) == 3 else None for each in given]
    if not any(found):
        return None
    widths = (*[node.length("query", 2)] * 2, m.shape(m.output)[2])
    parts = [
        new[1] if new else np.zeros(m.fixed(width, "width"), node.dtype().numpy())
        for new, width in zip(found, widths)
    ]
    unbiased = (new[0] if new else old for new, old in zip(found, given))
    return dict(zip(m.root.outputs, m.copy_all(m.root, *unbiased, bias=np.concatenate(parts))))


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
