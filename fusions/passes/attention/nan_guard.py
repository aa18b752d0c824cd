import math

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import ELEMENTWISE, RESHAPES, SELECTIONS
from fusions.analysis.ranges import Range
from fusions.analysis.views import view_chain
from fusions.graph import Type, kind, operands, producer, scalar
from fusions.passes.attention.scores import factor_of, trace
from fusions.passes.attention.softmax import (
    by_row,
    lowest,
    require_last_axis,
    without_dead_rows,
)
from fusions.rewrite import Match, Replacement, lowering, op, var
from fusions.rewrite.reshaping import with_rank

scores = var()
softmax = op.Softmax(scores, ...)
weights = softmax | op.Cast(softmax, ...)


@lowering(op.Where(op.IsNaN(weights), 0, weights))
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
    m.require(
        all(m.dtype(each) != Type.FLOAT16 or _is_mild_or_infinite(m, each) for each in others),
        "a finite fp16 mask may overflow with the scores, so only they tell which rows are NaN",
    )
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
    if _first_key_is_visible(m, mask):
        return m[weights]
    mask, alive = _defused(m, with_rank(m, mask, max(1, len(m.shape(mask)))))
    safe = m.copy(m.node(softmax), m.cast(m.op.Add(raw, mask), m.dtype(m[scores])))
    dtype = m.dtype(m.output)
    return m.op.Mul(m.cast(safe, dtype), m.cast(alive, dtype))


def _is_mild_or_infinite(m: Match, mask: ir.Value, depth: int = 8) -> bool:
    half = lowest(Type.FLOAT16) / 2
    if m.ranges().within(mask, half, -half) or m.ranges().within(mask, -math.inf, -math.inf):
        return True
    node = producer(mask, "Where", "Cast", *SELECTIONS) if depth else None
    if node is None:
        return False
    sources = operands(node)[1:] if kind(node) == "Where" else operands(node)[:1]
    return all(_is_mild_or_infinite(m, each, depth - 1) for each in sources)


def _first_key_is_visible(m: Match, mask: ir.Value) -> bool:
    """Prove that no row is fully masked, as in a causal mask, by bounding its first column."""
    ranges, highest = m.ranges(), -lowest(m.dtype(mask))
    column: dict[ir.Value, Range | None] = {}
    pending, seen = [mask], {mask}
    while pending and len(seen) < 64:
        value = pending.pop()
        node, shape = value.producer(), m.fact(value).shape
        counter = producer(view_chain(value, RESHAPES)[0], "Range")
        if (
            counter
            and shape
            and shape[-1:] == m.fact(counter.outputs[0]).shape == (dims.product(shape),)
        ):
            column[value] = ranges(counter.inputs[0])
        elif node and _keeps_columns(m, node):
            fresh = [each for each in operands(node) if each not in seen]
            pending += fresh
            seen.update(fresh)
        else:
            column[value] = ranges(value)
    bounded = not pending and ranges.within(mask, -math.inf, highest)
    return bounded and m.ranges(column).within(mask, -highest, highest)


def _keeps_columns(m: Match, node: ir.Node) -> bool:
    if kind(node) in RESHAPES:
        before, after = m.fact(node.inputs[0]).shape, m.fact(node.outputs[0]).shape
        return bool(before and after and before[-1] == after[-1])
    return kind(node) in (*ELEMENTWISE, "Expand")


def _defused(m: Match, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    choice = producer(mask, "Where")
    fills = [scalar(each) for each in choice.inputs[1:]] if choice else []
    if (
        choice
        and fills == [0, -math.inf]
        and m.dtype(mask) == Type.FLOAT
        and m.shape(choice.inputs[0]) == m.shape(mask)
    ):
        # Beside a 0, fp32's lowest number masks as fully as -inf, and no score overflows it.
        alive = by_row(m, "ReduceMax", operands(choice)[0], Type.FLOAT)
        return m.op.Where(choice.inputs[0], 0.0, lowest(Type.FLOAT)), alive
    return without_dead_rows(m, mask, _dead_rows(m, mask))


def _dead_rows(m: Match, mask: ir.Value) -> ir.Value:
    """Find the rows whose Softmax is NaN: those of only -inf, and those with a NaN or +inf."""
    dtype = m.dtype(mask)
    dead = by_row(m, "ReduceMin", m.op.Less(mask, lowest(dtype)), dtype)
    if m.ranges().within(mask, -math.inf, -lowest(dtype)):
        return dead
    spoilt = m.op.Or(m.op.IsNaN(mask), m.op.Greater(mask, -lowest(dtype)))
    return m.op.Max(dead, by_row(m, "ReduceMax", spoilt, dtype))
