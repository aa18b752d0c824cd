import math

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.masks import on_diagonal
from fusions.analysis.operators import ELEMENTWISE, RESHAPES, SELECTIONS
from fusions.analysis.ranges import Range
from fusions.analysis.views import view_chain
from fusions.graph import Type, kind, operands, producer, scalar
from fusions.passes.attention.scores import Step, trace
from fusions.passes.attention.softmax import (
    by_row,
    hiding,
    lowest,
    require_last_axis,
    without_dead_rows,
)
from fusions.passes.repair.mending import mended
from fusions.rewrite import Match, Replacement, any_op, lowering, op, var
from fusions.rewrite.reshaping import expand, with_rank

scores = var()
flags = any_op("Cast", "Where")
softmax = op.Softmax(scores, ...)
weights = softmax | op.Cast(softmax, ...)


@lowering(op.Where(op.IsNaN(weights), 0, weights))
def nan_guard_removal(m: Match) -> Replacement:
    """PyTorch looks through every layer's attention weights for NaNs, which only fully masked
    rows give; this pass finds those rows once, from the mask."""
    require_last_axis(m, m.node(softmax))
    _, steps = m.need(trace(m[scores]), "the Softmax is not that of an attention")
    dtype = m.dtype(m[scores])
    m.require(dtype in (Type.FLOAT, Type.FLOAT16), "it is neither fp32 nor fp16")
    widest = max((m.dtype(step.source).bitwidth for step in steps), default=0)
    m.require(widest <= dtype.bitwidth, "the scores are narrowed, and may overflow then")
    masks = [step for step in steps if step.kind in ("Add", "Sub", "Where", "Max")]
    if len(masks) == 1 and masks[0] is steps[-1] and _is_finite_and_huge(m, masks[0]):
        # Softmax is the same for any shift of a row, and a row with a 0 in its mask has no NaN.
        top = m.op.ReduceMax(with_rank(m, masks[0].other, len(m.shape(m[scores]))), axes=[-1])
        shifted = m.op.Add(masks[0].source, m.op.Sub(masks[0].other, mended(m, [top])[0]))
        return m.cast(m.copy(m.node(softmax), shifted), m.dtype(m.output))
    reaches, limit = _reaches(m, steps, masks), -lowest(dtype) * (1 + 1e-9)
    if sum(reaches) <= limit:
        return m[weights]
    # Beside the lowest number, the others must be too small to count.
    m.require(sum(reaches[:-1]) < limit / 1e8, "several masks may make a score infinite")
    last = masks[-1]
    only_casts = all(step.kind == "Cast" for step in steps[steps.index(last) + 1 :])
    m.require(only_casts and last.kind in ("Add", "Where"), "adding the mask is not the last step")
    mask = _as_addend(m, last)
    if _first_key_is_visible(m, mask):
        return m[weights]
    mask, source = with_rank(m, mask, max(1, len(m.shape(mask)))), last.source
    if (narrow := _in_fp16(m, source, mask)) is not None:
        source, mask = narrow
    mask, alive = _defused(m, mask)
    safe = m.copy(
        m.node(softmax), m.cast(m.op.Add(source, mask), m.dtype(source) if narrow else dtype)
    )
    (alive,) = mended(m, [m.cast(alive, m.dtype(m.output))])
    return m.op.Mul(m.cast(safe, m.dtype(m.output)), alive)


@nan_guard_removal.rule(op.ReduceMax(flags, ...) | op.ReduceMin(flags, ...))
def _without_padding(m: Match) -> Replacement:
    """No row is fully masked if each query sees its own key."""
    shape = m.fact(m[flags]).shape
    if not shape or len(shape) < 2 or (ends := m.ranges()(m[flags])) is None:
        return None
    decisive = float(ends[kind(m.root) == "ReduceMax"])
    if m.shape(m.output) != (*shape[:-1], 1) or not m.sizes.at_most(shape[-2], shape[-1]):
        return None
    if on_diagonal(m.facts, m[flags], shape) != decisive:
        return None
    return expand(m, m.constant(decisive, m.dtype(m.output)), m.shape(m.output))


def _is_finite_and_huge(m: Match, mask: Step) -> bool:
    """Such a mask overflows with the scores on a GPU. The CPU adds the two in fp32."""
    if mask.kind != "Add" or m.dtype(mask.other) != Type.FLOAT16:
        return False
    is_finite = m.ranges().within(mask.other, lowest(Type.FLOAT16), 0)
    return is_finite and not _is_mild_or_infinite(m, mask.other)


def _in_fp16(m: Match, source: ir.Value, mask: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Scores that were widened only to meet a mask of 0 and minus infinity can meet it in fp16."""
    cast, choice = producer(source, "Cast"), producer(mask, "Where")
    if cast is None or choice is None or m.dtype(cast.inputs[0]) != Type.FLOAT16:
        return None
    visible, *fills = operands(choice)
    if list(map(scalar, fills)) != [0, -math.inf] or m.shape(visible) != m.shape(mask):
        return None
    return operands(cast)[0], m.op.Where(visible, m.constant(0.0, Type.FLOAT16), -math.inf)


def _reaches(m: Match, steps: list[Step], masks: list[Step]) -> list[float]:
    """Return the largest magnitude that each mask can add to a score."""
    factors = [step.factor for step in steps if step.kind in ("Mul", "Div")]
    scale = math.prod(
        max(1, m.need(each, "the scores' factor is not one positive number")) for each in factors
    )
    halves = [step.other for step in masks if m.dtype(step.other) == Type.FLOAT16]
    m.require(
        all(_is_mild_or_infinite(m, each) for each in halves),
        "a finite fp16 mask may overflow with the scores, so only they tell which rows are NaN",
    )
    bounds = (m.ranges()(step.other) or (-math.inf, math.inf) for step in masks)
    return [scale * max(-low, high) for low, high in bounds]


def _as_addend(m: Match, mask: Step) -> ir.Value:
    if mask.kind == "Add":
        return mask.other
    m.require(m.ranges().within(mask.other, -math.inf, -math.inf), "the fill may not be -inf")
    return m.op.Where(
        mask.condition, *mask.choices(m.constant(0.0, m.dtype(mask.other)), mask.other)
    )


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
        node = value.producer()
        if (counter := _counts_columns(m, value)) is not None:
            start, _, _ = operands(counter)
            column[value] = ranges(start)
        elif node and _keeps_columns(m, node):
            fresh = [each for each in operands(node) if each not in seen]
            pending += fresh
            seen.update(fresh)
        else:
            column[value] = ranges(value)
    bounded = not pending and ranges.within(mask, -math.inf, highest)
    return bounded and m.ranges(column).within(mask, -highest, highest)


def _counts_columns(m: Match, value: ir.Value) -> ir.Node | None:
    """Return the Range that a value is, if that runs along its last axis."""
    counter, shape = producer(view_chain(value, RESHAPES)[0], "Range"), m.fact(value).shape
    if counter is None or not shape or shape[-1] != dims.product(shape):
        return None
    return counter if m.fact(counter.outputs[0]).shape == shape[-1:] else None


def _keeps_columns(m: Match, node: ir.Node) -> bool:
    if kind(node) in RESHAPES:
        before, after = m.fact(node.inputs[0]).shape, m.fact(node.outputs[0]).shape
        return bool(before and after and before[-1] == after[-1])
    return kind(node) in (*ELEMENTWISE, "Expand")


def _defused(m: Match, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return a mask under which Softmax gives no NaN, and the factor that zeroes the rows."""
    choice = producer(mask, "Where")
    if choice is not None:
        visible, *fills = operands(choice)
        if list(map(scalar, fills)) == [0, -math.inf] and m.shape(visible) == m.shape(mask):
            alive = by_row(m, "ReduceMax", visible, m.dtype(mask))
            if m.dtype(mask) == Type.FLOAT16:
                return m.op.Where(m.cast(alive, Type.BOOL), mask, 0.0), alive
            # Beside a 0, this number masks as fully as -inf, and no score overflows it.
            return m.op.Where(visible, 0.0, hiding(Type.FLOAT)), alive
    return without_dead_rows(m, mask, _dead_rows(m, mask))


def _dead_rows(m: Match, mask: ir.Value) -> ir.Value:
    """Find the rows whose Softmax is NaN: those of only -inf, and those with a NaN or +inf."""
    dtype = m.dtype(mask)
    dead = by_row(m, "ReduceMin", m.op.Less(mask, lowest(dtype)), dtype)
    if m.ranges().within(mask, -math.inf, -lowest(dtype)):
        return dead
    spoilt = m.op.Or(m.op.IsNaN(mask), m.op.Greater(mask, -lowest(dtype)))
    return m.op.Max(dead, by_row(m, "ReduceMax", spoilt, dtype))
