from fusions.passes.operands import row
from fusions.rewrite import Match, Replacement, op, rule, var

x, bias = var(), var()
biased = op.Add(x, bias)


@rule(op.ms.Gelu(biased) | op.Gelu(biased))
def bias_gelu_fusion(m: Match) -> Replacement:
    """Joins a Gelu and the bias that is added before it into one BiasGelu."""
    return m.ms.BiasGelu(m[x], row(m, m[bias], m[x]))
