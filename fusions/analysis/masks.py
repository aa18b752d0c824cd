"""What an attention bias amounts to, found by working out a formula for one of its elements."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.analysis.dims import Dim, Expr, Shape, Unknowable
from fusions.analysis.fact import Site
from fusions.analysis.facts import Facts
from fusions.analysis.positions import RING, Reader, coordinates, lost
from fusions.graph import FLOATS, Type, array, kind, operands

MASKED = -24576.0
"""What `--dtype` makes of a mask in fp16. Small scores vanish beside it, and the sum of two such is
finite."""
_MOST_TESTS = 4


class Mask(NamedTuple):
    """Where `padding` is all ones, the bias is 0 for each key that a query sees, hiding the rest.

    The queries are the last of the keys.
    """

    causal: bool
    """Whether a query sees no key after itself."""
    window: int | None
    """How many keys it sees at most, itself included."""
    padding: ir.Value | None
    """An integer or boolean input that can hide further keys."""


class Cases(NamedTuple):
    """A number that depends on whether some formulas of the position are at least 0."""

    tests: tuple[Dim, ...]
    number: Callable[[dict[Dim, bool]], float]


Element = Dim | Cases

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Min": min,
    "Max": max,
    "And": lambda a, b: a and b,
    "Or": lambda a, b: a or b,
    "Not": operator.not_,
    "Where": lambda condition, a, b: a if condition else b,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_ORDERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Less": lambda a, b: b - a - 1,
    "LessOrEqual": lambda a, b: b - a,
    "Greater": lambda a, b: a - b - 1,
    "GreaterOrEqual": lambda a, b: a - b,
}


def mask_of(facts: Facts, bias: ir.Value, scores: Shape) -> Mask | None:
    """Read a bias that is broadcast to [batch, heads, queries, keys]. None if it is no mask."""
    position = _position_in(scores)
    reader = _Reader(facts)
    try:
        cases = _as_cases(reader.broadcast(bias, position, scores))
    except Unknowable:
        return None
    ahead = position[3] - position[2] - (scores[3] - scores[2])
    is_last = scores[2] == 1
    ends = _band(cases, ahead, facts[bias].dtype, is_last) if len(reader.padding) < 2 else None
    if ends is None or ends[1] not in (0, math.inf) or (ends[0] > -math.inf and ends[1]):
        return None
    window = None if ends[0] == -math.inf else 1 - int(ends[0])
    return Mask(ends[1] == 0, window, next(iter(reader.padding), None))


def on_diagonal(facts: Facts, value: ir.Value, shape: Shape) -> float | None:
    """Return the number that a mask has wherever a query meets its own key, whatever the inputs."""
    *outer, row, _ = _position_in(shape)
    reader = _Reader(facts)
    try:
        cases = _as_cases(reader.element(value, [*outer, row, row + shape[-1] - shape[-2]]))
    except Unknowable:
        return None
    return None if cases.tests or reader.padding else cases.number({})


def _position_in(shape: Shape) -> list[Dim]:
    return [0 if length == 1 else at for length, at in zip(shape, coordinates(len(shape)))]


def _band(
    cases: Cases, ahead: Dim, dtype: Type | None, is_last: bool
) -> tuple[float, float] | None:
    """Return how far a key may be ahead of its query, at the least and at the most, to be seen.

    No key is ahead of a query that `is_last`.
    """
    steps: dict[Dim, tuple[int, int]] = {}
    for test, sign in itertools.product(cases.tests, (1, -1)):
        if isinstance(rest := test - ahead * sign, int):
            steps[test] = sign, rest
    if len(steps) < len(cases.tests) or dtype not in FLOATS:
        return None
    edges = {
        edge + step
        for sign, rest in steps.values()
        for edge in [-sign * rest]
        for step in (-1, 0, 1)
    }
    points = sorted(point for point in edges | {0} if point <= 0 or not is_last)
    found = [
        cases.number({t: sign * p + rest >= 0 for t, (sign, rest) in steps.items()}) for p in points
    ]
    hiding = max(float(np.finfo(dtype.numpy()).min), -1e30) if dtype else 0
    harmless = (0, MASKED) if dtype == Type.FLOAT16 else (0,)
    seen = [index for index, number in enumerate(found) if number == 0]
    if (
        not all(number in harmless or number <= hiding for number in found)
        or found[points.index(0)]
    ):
        return None
    if seen != list(range(seen[0], seen[-1] + 1)):
        return None
    first = points[seen[0]] if seen[0] else -math.inf
    return first, points[seen[-1]] if is_last or seen[-1] < len(points) - 1 else math.inf


class _Reader(Reader[Cases]):
    """Every integer input is taken to hold ones."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.padding: dict[ir.Value, None] = {}

    def _computed(self, site: Site, value: ir.Value, at: Sequence[Dim]) -> Element:
        name, source, dtype = kind(site.node), operands(site.node)[0], self._facts[value].dtype
        if name in _ARITHMETIC:
            return _combined(name, self._operands(site, value, at), dtype)
        if name == "Cast":
            return _converted(self.element(source, at), dtype)
        if name == "ConstantOfShape":
            fill = site.attribute("value")
            return _number(0 if fill is None else fill.numpy().ravel()[0].item())
        if name == "Trilu":
            distance = at[-1] - at[-2] - (site.items("k")[0] if site.has("k") else 0)
            kept = _test(distance if site.attribute("upper", 1) else -distance)
            return _combined("Where", [kept, self.element(source, at), 0], None)
        if name in ("Gather", "GatherND") and self._is_ones(source):
            return _number(1)
        raise Unknowable

    def _is_ones(self, value: ir.Value) -> bool:
        """Any selection from a tensor of ones is ones."""
        found = _as_cases(self.element(value, [lost() for _ in self._shape(value)]))
        return not found.tests and found.number({}) == 1

    def _leaf(self, value: ir.Value, at: Sequence[Dim]) -> Element:
        content = array(value, limit=1 << 12)
        if content is not None and content.size and (content == content.flat[0]).all():
            return _number(content.flat[0].item())
        if not value.is_graph_input() or self._facts[value].dtype in FLOATS:
            raise Unknowable
        self.padding[value] = None
        return _number(1)


def _number(number: float) -> Cases:
    return Cases((), lambda _: number)


def _test(formula: Dim) -> Cases:
    if isinstance(formula, int):
        return _number(formula >= 0)
    return Cases((formula,), lambda answers: answers[formula])


def _as_cases(element: Element) -> Cases:
    if isinstance(element, Expr):
        raise Unknowable
    return _number(element) if isinstance(element, int) else element


def _converted(element: Element, dtype: Type | None) -> Element:
    if not isinstance(element, Cases):
        if dtype in (Type.INT32, Type.INT64):
            return element
        element = _as_cases(element)
    if dtype is None or dtype not in (*FLOATS, Type.BOOL, Type.INT32, Type.INT64):
        raise Unknowable
    inner, numpy_type = element.number, dtype.numpy()

    def number(answers: dict[Dim, bool]) -> float:
        with np.errstate(all="ignore"):
            return float(np.float64(inner(answers)).astype(numpy_type))

    return Cases(element.tests, number)


def _combined(name: str, given: list[Element], dtype: Type | None) -> Element:
    formulas = [each for each in given if not isinstance(each, Cases)]
    if len(formulas) == len(given) and name in RING:
        return RING[name](*formulas)
    if len(formulas) == len(given) and name in _ORDERS:
        return _test(_ORDERS[name](*formulas))
    parts = list(map(_as_cases, given))
    tests = tuple(dict.fromkeys(test for part in parts for test in part.tests))
    if len(tests) > _MOST_TESTS:
        raise Unknowable
    found = Cases(tests, lambda answers: _ARITHMETIC[name](*(p.number(answers) for p in parts)))
    return found if dtype is None else _converted(found, dtype)
