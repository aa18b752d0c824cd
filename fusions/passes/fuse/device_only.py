"""Kernels of diffusion models that the CPU lacks."""

from fusions.analysis.views import part_of
from fusions.passes.operands import is_constant, is_row, row
from fusions.rewrite import Match, Replacement, op, rule, var

x, bias, skip, left, right = (var() for _ in range(5))


@rule(op.Mul(left, op.ms.Gelu(right) | op.Gelu(right)))
def split_gelu_fusion(m: Match) -> Replacement:
    """With `--device-only`, replaces a bias, a split in halves and their product with a Gelu by one
    BiasSplitGelu."""
    split = m.take(m[left], "Split") if m.target.device_only else None
    if split is None or tuple(split.outputs) != (m[left], m[right]):
        return None
    part, shape = part_of(m[left], m.facts), m.shape(m[left])
    if part is None or (part.axis, len(shape)) != (2, 3) or shape != m.shape(m[right]):
        return None
    for found in op.Add(x, bias).match(part.source, m.binding):
        if is_row(m, found.values[bias], found.values[x]):
            m.include(*found.nodes)
            return m.ms.BiasSplitGelu(found.values[x], row(m, found.values[bias], found.values[x]))
    return None


@rule(op.Add(op.Add(x, bias), skip))
def bias_add_fusion(m: Match) -> Replacement:
    """With `--device-only`, adds a bias and a residual that no norm follows in one BiasAdd."""
    if not (m.target.device_only and is_constant(m[bias]) and is_row(m, m[bias], m[x])):
        return None
    fits = len(m.shape(m[x])) == 3 and m.shape(m[x]) == m.shape(m[skip])
    return m.ms.BiasAdd(m[x], row(m, m[bias], m[x]), m[skip]) if fits else None
