from fusions.passes.attention import absorbing, core, padded_heads, transposed
from fusions.passes.attention.operator import recognized
from fusions.rewrite import Match, Replacement, rule


@rule(core.attended)
def attention_fusion(m: Match) -> Replacement:
    """Finds softmax(scale * Q K^T + mask) V in any spelling, with its cache, its shared heads and
    its rotary embedding, so that `AttentionLowering` can give it one kernel."""
    return core.recognize(m)


attention_fusion.rule(recognized)(absorbing.absorb)
attention_fusion.rule(padded_heads.cut)(padded_heads.narrower_values)
attention_fusion.rule(transposed.values_first)(transposed.weights_first)
attention_fusion.rule(transposed.over_rows)(transposed.softmax_over_rows)
attention_fusion.rule(transposed.of_swapped)(transposed.softmax_of_swapped)
