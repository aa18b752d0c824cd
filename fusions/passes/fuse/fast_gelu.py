from math import pi, sqrt

from fusions.passes.operands import row
from fusions.providers.hazard import APPROXIMATION
from fusions.rewrite import Match, Replacement, op, rule, var

A, B = sqrt(2 / pi), 0.044715

x, bias = var(), var()
tanh = op.Tanh(
    A * (x + B * x**3) | A * x * (1 + B * x**2) | x * (A + A * B * x**2) | A * x + A * B * x**3
)
biased = op.Add(x, bias)


@rule(0.5 * x * (1 + tanh) | x * (0.5 + 0.5 * tanh))
def fast_gelu_fusion(m: Match) -> Replacement:
    """Replaces the formula that approximates Gelu with tanh by one FastGelu, or by the standard
    Gelu from opset 20."""
    m.excuses.add(APPROXIMATION)  # The two functions differ by less than fp16 rounds.
    return m.op.Gelu(m[x], approximate="tanh") if m.has("Gelu") else m.ms.FastGelu(m[x])


@rule(op.ms.FastGelu(biased) | op.Gelu(biased, approximate="tanh"))
def bias_fast_gelu_fusion(m: Match) -> Replacement:
    """Lets a FastGelu add the bias that comes before it."""
    return m.ms.FastGelu(m[x], row(m, m[bias], m[x]))
