"""Read the arithmetic between a product of queries and keys and its Softmax."""

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Shape
from fusions.analysis.operators import RESHAPES, VIEWS
from fusions.graph import Type, kind, operands, producer, scalar
from fusions.passes.attention.softmax import lowest
from fusions.rewrite import Match
from fusions.rewrite.reshaping import expand, reshape, with_rank

_ABSORBING = -1e30
"""Adding a score to a number below this changes nothing, so to add it is to replace by it."""

# For each operator that may lie between the two, the inputs through which the scores may come.
_SLOTS: dict[str, tuple[int, ...]] = {"Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Where": (1, 2)}
_SLOTS |= dict.fromkeys(("Sub", "Div", "Cast", *RESHAPES), (0,))


class Step(NamedTuple):
    """A node that a tensor passes through, and the input by which it comes."""

    node: ir.Node
    slot: int

    @property
    def kind(self) -> str:
        return kind(self.node)

    @property
    def source(self) -> ir.Value:
        return operands(self.node)[self.slot]

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def other(self) -> ir.Value:
        """The second operand of arithmetic, or what a Where chooses instead."""
        return [value for slot, value in enumerate(operands(self.node)) if slot != self.slot][-1]

    @property
    def condition(self) -> ir.Value:
        return operands(self.node)[0]

    @property
    def factor(self) -> float | None:
        """The positive number by which a Mul or a Div multiplies the source."""
        number = scalar(self.other)
        if number is None or not 1e-6 < number < 1e6:
            return None
        return number if self.kind == "Mul" else 1 / number

    def choices(self, kept: ir.Value, fill: ir.Value | float) -> tuple[ir.Value | float, ...]:
        """Put two values in the order in which a Where has the source and the other."""
        return (kept, fill) if self.slot == 1 else (fill, kept)


def steps_into(value: ir.Value, *kinds: str) -> list[Step]:
    """Return the ways through a value's node, if it is of one of these kinds."""
    node = producer(value, *kinds)
    if node is None or (kind(node) == "Max" and len(node.inputs) != 2):
        return []
    return [Step(node, slot) for slot in _SLOTS.get(kind(node), (0,))]


def trace(
    value: ir.Value, depth: int = 10, also: tuple[str, ...] = ()
) -> tuple[ir.Node, list[Step]] | None:
    """Return the MatMul that scores come from, and the nodes after it in the order they run."""
    if (product := producer(value, "MatMul")) is not None:
        return product, []
    for step in steps_into(value, *_SLOTS, *also) if depth else ():
        if found := trace(step.source, depth - 1, also):
            product, earlier = found
            return product, [*earlier, step]
    return None


def unscaled(m: Match, value: ir.Value, depth: int = 6) -> tuple[ir.Value, float]:
    """Take constant factors out of an operand, from behind any reshapes and transposes."""
    if not depth:
        return value, 1.0
    if (view := producer(value, *VIEWS)) is not None:
        inner, scale = unscaled(m, operands(view)[0], depth - 1)
        return (value if inner is view.inputs[0] else m.copy(view, inner)), scale
    for step in steps_into(value, "Mul", "Div"):
        if step.factor is not None and m.fact(step.source).shape == m.shape(value):
            inner, scale = unscaled(m, step.source, depth - 1)
            return inner, scale * step.factor
    return value, 1.0


def by_head(m: Match, value: ir.Value, scores: Shape, lead: Shape) -> ir.Value:
    """Restate an operand that is broadcast to `scores` for [batch, heads, queries, keys]."""
    value = with_rank(m, value, len(scores))
    *outer, rows, columns = m.shape(value)
    if scores[:-2] == lead:
        return value
    if all(dim == 1 for dim in outer):
        return reshape(m, value, (1, 1, rows, columns))
    return reshape(m, expand(m, value, (*scores[:-2], rows, columns)), (*lead, rows, columns))


@dataclasses.dataclass
class Scores:
    """`scale * product + bias`, accumulated step by step."""

    m: Match
    lead: Shape
    """Batch and heads."""
    dtype: Type
    scale: float = 1.0
    bias: ir.Value | None = None
    """Of rank 4, and broadcast to [batch, heads, queries, keys]."""
    row_factors: list[Step] = dataclasses.field(default_factory=list)
    """The steps that scale each head or each row by its own number. The queries can take those."""

    def apply(self, step: Step) -> None:
        m = self.m
        before, after = m.shape(step.source), m.shape(step.result)
        if step.kind in RESHAPES:
            m.require(after[-2:] == before[-2:], "the scores are reshaped across queries or keys")
        same_heads = dims.product(after[:-2]) == dims.product(self.lead)
        m.require(after[-2] == before[-2] and same_heads, "a mask may be larger than the scores")
        m.include(step.node)
        if step.kind in ("Mul", "Div"):
            self._scale(step)
        elif step.kind in ("Add", "Sub"):
            term = self._term(m.cast(step.other, self.dtype), step)
            term = m.op.Neg(term) if step.kind == "Sub" else term
            self.bias = term if self.bias is None else m.op.Add(self.bias, term)
        elif step.kind == "Max":
            m.require(scalar(step.other) == lowest(Type.FLOAT), "the scores are clamped")
            if self.bias is not None:
                self.bias = m.op.Max(self.bias, lowest(Type.FLOAT))
        elif step.kind == "Where":
            self._fill(step)

    def _scale(self, step: Step) -> None:
        m, factor = self.m, step.factor
        if self.bias is not None:
            factor = m.need(factor, "the masked scores' factor is not one positive number")
            m.require(factor >= 1e-3, "a mask is scaled down")
            self.bias = m.op.Mul(self.bias, factor)
        if factor is not None:
            self.scale *= factor
            return
        m.require(m.shape(step.other)[-1:] in ((), (1,)), "the scores are multiplied key by key")
        m.require(self.dtype == Type.FLOAT, "on the queries, the scores' factor might overflow")
        self.row_factors.append(step)

    def _fill(self, step: Step) -> None:
        m, fill = self.m, scalar(step.other)
        absorbing = fill if fill is not None and fill <= _ABSORBING else None
        fill = m.need(
            absorbing,
            "masked scores are replaced by a number that an added mask would not reproduce",
        )
        kept = self.bias or m.constant(0.0, self.dtype)
        self.bias = m.op.Where(self._term(step.condition, step), *step.choices(kept, fill))

    def _term(self, value: ir.Value, step: Step) -> ir.Value:
        return by_head(self.m, value, self.m.shape(step.result), self.lead)
