import math

import onnx_ir as ir

from fusions.graph import Type, kind, operands
from fusions.passes.attention.scores import factor_of, trace
from fusions.passes.attention.softmax import (
    in_every_column,
    lowest,
    require_last_axis,
    without_dead_rows,
)
from fusions.rewrite import Kind, Match, Replacement, op, rule, var
from fusions.rewrite.reshaping import with_rank

scores = var()
softmax = op.Softmax(scores, ...)
weights = softmax | op.Cast(softmax, ...)


@rule(op.Where(op.IsNaN(weights), 0, weights), kind=Kind.LOWERING)
def nan_guard_removal(m: Match) -> Replacement:
    """Replace Where(IsNaN(softmax), 0, softmax) by a factor that zeroes fully masked rows.

    The factor depends on the mask alone, so all layers share it, and nothing is read back.
    """
    require_last_axis(m, m.node(softmax))
    _, steps = m.need(trace(m[scores]), "the Softmax is not that of an attention")
    m.require(m.dtype(m[scores]) in (Type.FLOAT, Type.FLOAT16), "it is neither fp32 nor fp16")
    widths = [m.dtype(node.inputs[index]).bitwidth for node, index in steps]
    m.require(max(widths, default=0) <= m.dtype(m[scores]).bitwidth, "the scores are narrowed")
    factors = [factor_of(*step) for step in steps if kind(step[0]) in ("Mul", "Div")]
    scale = math.prod(max(1, m.need(each, "the scale is not a number")) for each in factors)
    masks = [step for step in steps if kind(step[0]) in ("Add", "Sub", "Where", "Max")]
    others = [operands(n)[(3 if kind(n) == "Where" else 1) - index] for n, index in masks]
    reaches = [scale * max(map(abs, m.ranges()(each) or (math.inf,))) for each in others]
    limit = -lowest(m.dtype(m[scores])) * (1 + 1e-9)
    if sum(reaches) <= limit:
        return m[weights]
    node, index = masks[-1]
    m.require(sum(reaches[:-1]) < limit / 1e6, "several masks may make a score infinite")
    last = all(kind(each) == "Cast" for each, _ in steps[steps.index(masks[-1]) + 1 :])
    m.require(last and kind(node) in ("Add", "Where"), "the mask is not applied last")
    raw, inputs = operands(node)[index], operands(node)
    if kind(node) == "Add":
        mask = inputs[1 - index]
    else:
        m.require(
            m.ranges().within(inputs[3 - index], -math.inf, -math.inf), "the fill is not -inf"
        )
        choices = (0.0, inputs[2]) if index == 1 else (inputs[1], 0.0)
        mask = m.op.Where(inputs[0], *choices)
    mask = with_rank(m, mask, max(1, len(m.shape(mask))))
    mask, alive = without_dead_rows(m, mask, _dead_rows(m, mask))
    safe = m.copy(m.node(softmax), m.cast(m.op.Add(raw, mask), m.dtype(m[scores])))
    dtype = m.dtype(m.output)
    return m.op.Mul(m.cast(safe, dtype), m.cast(alive, dtype))


def _dead_rows(m: Match, mask: ir.Value) -> ir.Value:
    """Find the rows whose Softmax is NaN: those of only -inf, and those with a NaN or +inf."""
    dtype = m.dtype(mask)
    dead = in_every_column(m, m.op.Less(mask, lowest(dtype)), dtype)
    if m.ranges().within(mask, -math.inf, -lowest(dtype)):
        return dead
    spoilt = m.op.Or(m.op.IsNaN(mask), m.op.Greater(mask, -lowest(dtype)))
    return m.op.Max(dead, m.op.ReduceMax(m.cast(spoilt, dtype), axes=[-1], keepdims=1))
