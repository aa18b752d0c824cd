from math import sqrt

from fusions.rewrite import Match, Replacement, op, rule, var, whole

x = var()
erf = op.Erf(x / sqrt(2))
half = whole(0.5 * x)


@rule(
    0.5 * x * (1 + erf)
    | x * (0.5 + 0.5 * erf)
    | 0.5 * (x + x * erf)
    | half + half * erf
    | 0.5 * x * (1 - op.Erf(x / -sqrt(2)))
)
def gelu_fusion(m: Match) -> Replacement:
    """Replaces the formula x/2 * (1 + erf(x / sqrt(2))), however it is arranged, by one Gelu."""
    return m.op.Gelu(m[x]) if m.has("Gelu") else m.ms.Gelu(m[x])
