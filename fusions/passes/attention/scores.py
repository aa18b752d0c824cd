"""Read the arithmetic between a product of queries and keys and its Softmax."""

import dataclasses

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
_ROUTES: dict[str, tuple[int, ...]] = {"Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Where": (1, 2)}
_ROUTES |= dict.fromkeys(("Sub", "Div", "Cast", *RESHAPES), (0,))

Step = tuple[ir.Node, int]


def trace(value: ir.Value, depth: int = 10) -> tuple[ir.Node, list[Step]] | None:
    """Return the MatMul that scores come from, and the nodes after it in the order they run."""
    node = value.producer()
    if node is None or not depth:
        return None
    if kind(node) == "MatMul":
        return node, []
    for index in _ROUTES.get(kind(node), ()):
        if index < len(node.inputs) and (found := trace(operands(node)[index], depth - 1)):
            return found[0], [*found[1], (node, index)]
    return None


def unscaled(m: Match, value: ir.Value, depth: int = 6) -> tuple[ir.Value, float]:
    """Take constant factors out of an operand, from behind any reshapes and transposes."""
    node = producer(value, "Mul", "Div", *VIEWS) if depth else None
    if node is None:
        return value, 1.0
    if kind(node) in VIEWS:
        inner, scale = unscaled(m, operands(node)[0], depth - 1)
        return (value if inner is node.inputs[0] else m.copy(node, inner)), scale
    for index in _ROUTES[kind(node)]:
        source, factor = operands(node)[index], factor_of(node, index)
        if factor is not None and m.fact(source).shape == m.shape(value):
            inner, scale = unscaled(m, source, depth - 1)
            return inner, scale * factor
    return value, 1.0


def factor_of(node: ir.Node, index: int) -> float | None:
    """Return the positive number by which a Mul or a Div multiplies one of its inputs."""
    number = scalar(node.inputs[1 - index])
    if number is None or not 1e-6 < number < 1e6:
        return None
    return number if kind(node) == "Mul" else 1 / number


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

    def apply(self, node: ir.Node, index: int) -> None:
        m, name, inputs = self.m, kind(node), operands(node)
        before, after = m.shape(inputs[index]), m.shape(node.outputs[0])
        same_rows = after[-2:-1] == before[-2:-1]
        same_heads = dims.product(after[:-2]) == dims.product(self.lead)
        m.require(same_rows and same_heads, "a mask may be larger than the scores")
        m.include(node)
        if name in RESHAPES:
            m.require(after[-1] == before[-1], "the scores are reshaped across keys")
        elif name in ("Mul", "Div"):
            factor = m.need(factor_of(node, index), "the scores' factor is not one positive number")
            self.scale *= factor
            self.bias = self.bias and m.op.Mul(self.bias, factor)
            m.require(self.bias is None or factor >= 1e-3, "a mask is scaled down")
        elif name in ("Add", "Sub"):
            term = self._term(inputs[1 - index], after)
            term = m.op.Neg(term) if name == "Sub" else term
            self.bias = term if self.bias is None else m.op.Add(self.bias, term)
        elif name == "Max":
            floor = scalar(inputs[1 - index])
            m.require(len(inputs) == 2 and floor == lowest(Type.FLOAT), "the scores are clamped")
            self.bias = self.bias and m.op.Max(self.bias, floor)
        elif name == "Where":
            fill = scalar(inputs[3 - index])
            m.require(
                fill is not None and fill <= _ABSORBING,
                "masked scores are replaced by a number that an added mask would not reproduce",
            )
            kept = self.bias or m.constant(0.0, self.dtype)
            choices = (kept, fill) if index == 1 else (fill, kept)
            self.bias = m.op.Where(self._term(inputs[0], after), *choices)

    def _term(self, value: ir.Value, scores: Shape) -> ir.Value:
        """Bring an operand from the shape that the scores have at its step to rank 4."""
        m = self.m
        value = with_rank(m, value, len(scores))
        if m.dtype(value) != Type.BOOL:
            value = m.cast(value, self.dtype)
        *lead, rows, columns = m.shape(value)
        if scores[:-2] == self.lead:
            return value
        if all(dim == 1 for dim in lead):
            return reshape(m, value, (1, 1, rows, columns))
        full = expand(m, value, (*scores[:-2], rows, columns))
        return reshape(m, full, (*self.lead, rows, columns))
