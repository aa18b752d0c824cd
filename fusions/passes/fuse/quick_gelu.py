from fusions.rewrite import Match, Replacement, number, op, rule, var

x, alpha = var(), number()


@rule(x * op.Sigmoid(x | alpha * x))
def quick_gelu_fusion(m: Match) -> Replacement:
    """Replaces x * sigmoid(alpha * x), which is SiLU when alpha is 1, by one QuickGelu."""
    return m.ms.QuickGelu(m[x], alpha=m.number(alpha) if alpha in m else 1.0)
