import numpy as np

from fusions.analysis.operators import MHA
from fusions.graph import Type, attributes, is_used, sole_reader
from fusions.passes.attention.projection_bias import without_bias
from fusions.passes.projections import Projection, side_by_side
from fusions.rewrite import Match, Replacement, any_op, rule


@rule(any_op(MHA))
def packed_attention_fusion(m: Match) -> Replacement:
    """Moves the projections for Q, K and V into a masked self-attention, whose kernel then
    computes them head by head and transposes nothing."""
    node = m.site()
    # Without a mask MultiHeadAttention has a faster way, which keeps no scores.
    if not (node.has("attention_bias") and node.has("value")) or node.dtype() != Type.FLOAT:
        return None
    if node.has("key_padding_mask"):
        return None  # It may be there to stop the model on a GPU, which this kernel would not.
    if node.has("bias") or any(m.root.inputs[6:]) or any(map(is_used, m.root.outputs[1:])):
        return None
    parts, biases = [], []
    for value in map(m.input, range(3)):
        product, bias = without_bias(m, value) or (value, None)
        part = Projection.of(product.producer())
        if part is None or part.is_quantized or not sole_reader(product):
            return None
        parts.append(part)
        biases.append(np.zeros(part.width, np.float32) if bias is None else bias)
    source, *others = {part.node.inputs[0] for part in parts}
    if others or len({part.width for part in parts}) > 1:
        return None
    m.include(*(part.node for part in parts))
    return m.ms.Attention(
        source,
        side_by_side([part.tensors[0] for part in parts]),
        np.concatenate(biases),
        attention_bias=node.operand("attention_bias"),
        **attributes(m.root),
    )
