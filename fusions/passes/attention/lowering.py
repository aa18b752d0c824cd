from fusions.passes.attention import kernels
from fusions.passes.attention.operator import Attention, recognized
from fusions.rewrite import Match, Refusal, Replacement, lowering


@lowering(recognized)
def attention_lowering(m: Match) -> Replacement:
    """Gives each attention that was found the fastest kernel that is right on the target:
    GroupQueryAttention, MultiHeadAttention, or separate operators."""
    attention = Attention.of(m)
    try:
        outputs = kernels.fused(m, attention)
    except Refusal:
        m.keep_only(())
        outputs = kernels.plain(m, attention)
    # An operand may fix a length that the query leaves open.
    return {old: m.vouch(new, m.shape(old)) for old, new in zip(m.root.outputs, outputs)}
