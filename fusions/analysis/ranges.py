"""Bounds on the elements of a tensor. Having bounds also means that no element is NaN."""

import contextlib
import math
from collections.abc import Callable, Mapping
from itertools import product

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.axes import reduced_axes
from fusions.analysis.dims import Unknowable
from fusions.analysis.facts import Facts
from fusions.analysis.operators import COMPARISONS, SELECTIONS
from fusions.analysis.sizes import LONGEST
from fusions.graph import FLOATS, INTEGERS, Type, array, attribute, kind, operands

Range = tuple[float, float]

_DEPTH = 48
_RISING: dict[str, Callable[[float], float]] = {
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sign": lambda x: float(np.sign(x)),
    "Relu": lambda x: max(x, 0),
}
_CORNERS: dict[str, Callable[[float, float], float]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
}


class Ranges:
    """Computes bounds on demand. `given` states bounds to assume for some values."""

    def __init__(self, facts: Facts, given: Mapping[ir.Value, Range | None] | None = None) -> None:
        self._facts = facts
        self._longest = facts.assumptions.longest_axis
        self.counts_on_lengths = False
        """Whether some answer rests on the assumption that no axis is very long."""
        self._found: dict[ir.Value, Range | None] = dict(given or {})

    def __call__(self, value: ir.Value | None, depth: int = 0) -> Range | None:
        if value is None:
            return None
        if value not in self._found:
            dtype = self._facts[value].dtype
            with np.errstate(all="ignore"):
                bounds = self._compute(value, depth + 1) if depth < _DEPTH else None
                self._found[value] = None if dtype is None else _as_type(bounds, dtype)
        return self._found[value]

    def within(self, value: ir.Value, low: float, high: float) -> bool:
        bounds = self(value)
        return bounds is not None and low <= bounds[0] and bounds[1] <= high

    def _compute(self, value: ir.Value, depth: int) -> Range | None:
        fact, node = self._facts[value], value.producer()
        if node is None:
            content = array(value)
            if (
                content is None
                or not content.size
                or fact.dtype not in FLOATS | INTEGERS | {Type.BOOL}
            ):
                return None
            return content.min().item(), content.max().item()
        sizes = self._facts.sizes(node.graph)
        if fact.items:
            self.counts_on_lengths |= dims.static(fact.items) is None
            return _hull([sizes.bounds(item, self._longest) for item in fact.items])
        name, inputs = kind(node), operands(node)

        def of(index: int) -> Range | None:
            return self(inputs[index], depth)

        if name in (*SELECTIONS, "Cast", "GatherElements", "GatherND"):
            if name == "Cast" and fact.dtype == Type.BOOL:
                return None
            return of(0)
        if name == "Trilu":
            return _hull([of(0), (0, 0)])
        if name == "ConstantOfShape":
            fill = attribute(node, "value")
            numbers = [0] if fill is None else fill.numpy().ravel().tolist()
            return _hull([(each, each) for each in numbers]) if numbers else None
        if name in ("Shape", "NonZero", "ArgMax", "ArgMin") or (name == "TopK" and value.index()):
            return 0, LONGEST
        if name == "Concat":
            return _hull([of(index) for index in range(len(inputs))])
        if name == "Range":
            return _hull([of(0), of(1)])
        if name == "Where":
            return self._where(inputs, depth)
        if name == "Mod" and fact.dtype in INTEGERS and (divisor := of(1)) and divisor[0] > 0:
            signed = attribute(node, "fmod") and not self.within(inputs[0], 0, math.inf)
            return (1 - divisor[1] if signed else 0), divisor[1] - 1
        if name == "CumSum":
            each, shape = of(0), self._facts[inputs[0]].shape
            count = max(sizes.bounds(dim, self._longest)[1] for dim in shape) if shape else LONGEST
            self.counts_on_lengths = True
            return each and (min(0, each[0] * count), max(0, each[1] * count))
        if name in ("ReduceMax", "ReduceMin"):
            return of(0) if all(map(sizes.positive, self._facts[inputs[0]].shape or (0,))) else None
        if name in ("And", "Or"):
            return _pointwise("Min" if name == "And" else "Max", [of(0), of(1)])
        if name == "ReduceSum" and (each := of(0)) and (site := self._facts.site(node)):
            with contextlib.suppress(Unknowable):
                count = sizes.bounds(dims.product(site.shape()[at] for at in reduced_axes(site)))[1]
                return min(0, each[0] * count), max(0, each[1] * count)
        if name == "Clip" and len(node.inputs) == len(inputs) == 3:
            return _pointwise("Min", [_pointwise("Max", [of(0), of(1)]), of(2)])
        if name in (*_RISING, *_CORNERS, *COMPARISONS, "Min", "Max", "Neg", "Abs", "Not"):
            return _pointwise(name, [of(index) for index in range(len(inputs))])
        return None

    def _where(self, inputs: list[ir.Value], depth: int) -> Range | None:
        condition, chosen, other = inputs
        low, high = self(condition, depth) or (0, 1)
        taken = [chosen] if low else [chosen, other] if high else [other]
        return _hull([self(value, depth) for value in taken])


def _hull(ranges: list[Range | None]) -> Range | None:
    ends = [end for each in ranges for end in each or (math.nan,)]
    return None if any(map(math.isnan, ends)) else (min(ends), max(ends))


def _pointwise(name: str, given: list[Range | None]) -> Range | None:
    ranges = [each for each in given if each is not None]
    if len(ranges) < len(given):
        return None
    (low, high), (least, most) = ranges[0], ranges[-1]
    if name in _RISING:
        return _hull([(_RISING[name](low), _RISING[name](high))])
    if name in ("Min", "Max"):
        pick = min if name == "Min" else max
        return pick(each[0] for each in ranges), pick(each[1] for each in ranges)
    if name in ("Neg", "Not"):
        top = 1 if name == "Not" else 0
        return top - high, top - low
    if name == "Abs":
        return max(low, -high, 0), max(-low, high)
    if name == "Equal":
        return int(low == high == least == most), int(low <= most and least <= high)
    if name in COMPARISONS:
        if name.startswith("Greater"):
            (low, high), (least, most) = (least, most), (low, high)
        if name.endswith("OrEqual"):
            return int(high <= least), int(low <= most)
        return int(high < least), int(low < most)
    infinite = any(map(math.isinf, (low, high, least, most)))
    if least <= 0 <= most and (name == "Div" or (name == "Mul" and infinite)):
        return None
    if name == "Mul" and infinite and low <= 0 <= high:
        return None
    corners = [_CORNERS[name](a, b) for a, b in product((low, high), (least, most))]
    return _hull([(corner, corner) for corner in corners])


def _as_type(bounds: Range | None, dtype: Type) -> Range | None:
    """Round bounds as an element type does. An integer that may have wrapped could be any."""
    bounds = _hull([bounds])
    if dtype == Type.BOOL:
        return bounds or (0, 1)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype.numpy())
        if bounds is None or bounds[0] < limits.min or bounds[1] > limits.max:
            return limits.min, limits.max
        return math.trunc(bounds[0]), math.trunc(bounds[1])
    if bounds is None or dtype not in FLOATS:
        return None
    low, high = np.array(bounds, np.float64).astype(dtype.numpy()).tolist()
    return low, high
