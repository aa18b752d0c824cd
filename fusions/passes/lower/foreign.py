"""Other tools' fusions that fall back to the CPU, or that a kernel gets wrong."""

from collections.abc import Callable

import numpy as np

from fusions.graph import MICROSOFT, Type
from fusions.passes.attention import foreign
from fusions.passes.repair.mending import mended, worth_repairing
from fusions.providers.hazard import Way
from fusions.rewrite import Match, Replacement, any_op, lowering
from fusions.rewrite.lengths import size, sizes


@lowering(
    any_op(
        *(
            f"{MICROSOFT}.{op}"
            for op in ("Attention", "MultiHeadAttention", "EmbedLayerNormalization")
        )
    )
)
def foreign_fusion_lowering(m: Match) -> Replacement:
    """Restate the fused attention and embeddings of other tools, where the target cannot run them
    or gets them wrong."""
    m.repaired = [each for each in worth_repairing(m) if Way.RESTATED in each.hazard.ways]
    if not m.repaired and not m.placement.falls_back(m.root):
        return None
    return _READERS[m.root.op_type](m)


def _embeddings(m: Match) -> Replacement:
    node = m.site()
    batch, tokens = node.shape("input_ids", rank=2)
    positions = node.operand("position_ids") or m.op.Range(0, size(m, tokens, Type.INT32), 1)
    words = m.op.Gather(node.operand("word_embedding"), node.operand("input_ids"))
    total = m.op.Add(words, m.op.Gather(node.operand("position_embedding"), positions))
    if (segments := node.operand("segment_ids")) is not None:
        total = m.op.Add(total, m.op.Gather(node.operand("segment_embedding"), segments))
    affine = node.operand("gamma"), node.operand("beta")
    normalized = m.op.LayerNormalization(total, *affine, epsilon=node.attribute("epsilon", 1e-12))
    if (mask := node.operand("mask")) is None:
        lengths = m.op.Expand(np.zeros((), np.int32), sizes(m, [batch]))
    else:
        lengths = m.op.ReduceSum(m.cast(m.op.Equal(mask, 1), Type.INT32), axes=[1], keepdims=0)
    return dict(zip(m.root.outputs, mended(m, (normalized, lengths, total))))


_READERS: dict[str, Callable[[Match], Replacement]] = {
    "Attention": foreign.packed,
    "MultiHeadAttention": foreign.multi_head,
    "EmbedLayerNormalization": _embeddings,
}
