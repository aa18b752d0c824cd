"""The ways in which a value can be read as a flat sum or a flat product."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from fusions.graph import array, kind, operands, scalar

_DEPTH = 4


class Spelling(NamedTuple):
    parts: tuple[tuple[ir.Value, float], ...]
    """Each term with its sign, or each factor with its power."""
    nodes: tuple[ir.Node, ...] = ()
    coefficient: float = 1.0
    rank: int = 0
    """The highest rank among the constants that went into the coefficient and the powers."""


def kinds_behind(node: ir.Node, through: Collection[str], depth: int = _DEPTH) -> set[str]:
    """Return the operators that give the parts of a sum or a product, in any of its readings."""
    found = set()
    for value in node.inputs:
        if value is not None and (source := value.producer()) is not None:
            found.add(kind(source))
            if depth and kind(source) in through:
                found |= kinds_behind(source, through, depth - 1)
    return found


def sums(value: ir.Value, most: int, sign: float = 1) -> Iterator[Spelling]:
    """Yield each reading with at most `most` terms."""
    yield Spelling(((value, sign),))
    node = value.producer()
    if node is None or most < 2 or kind(node) not in ("Add", "Sub", "Sum") or len(node.inputs) != 2:
        return
    left, right = operands(node)
    for a in sums(left, most - 1, sign):
        for b in sums(right, most - len(a.parts), -sign if kind(node) == "Sub" else sign):
            yield Spelling(a.parts + b.parts, (node, *a.nodes, *b.nodes))


def products(
    value: ir.Value, most: int, power: float = 1, depth: int = _DEPTH
) -> Iterator[Spelling]:
    """Yield each reading with at most `most` different factors."""
    if (found := scalar(value)) is not None:
        if math.isfinite(found) and 1e-30 < abs(found) < 1e30 and abs(power) <= 4:
            yield Spelling((), (), found**power, _rank(value))
        return
    yield Spelling(((value, power),))
    node = value.producer()
    if node is None or not depth:
        return
    name, inputs = kind(node), operands(node)
    if name in ("Mul", "Div"):
        rights = list(products(inputs[1], most, power if name == "Mul" else -power, depth - 1))
        for a in products(inputs[0], most, power, depth - 1):
            for b in rights:
                parts = _merge(a.parts + b.parts)
                if len(parts) <= most:
                    nodes = (node, *a.nodes, *b.nodes)
                    yield Spelling(parts, nodes, a.coefficient * b.coefficient, max(a.rank, b.rank))
    elif (raised := _power(name, inputs)) is not None:
        exponent, rank = raised
        if exponent != int(exponent):  # A root of a product is not the product of roots.
            yield Spelling(((inputs[0], power * exponent),), (node,), 1.0, rank)
            return
        sign = -1 if name == "Neg" and power % 2 else 1
        for inner in products(inputs[0], most, power * exponent, depth - 1):
            # Nor does squaring undo a root: the root of a negative number is NaN.
            if abs(exponent) == 1 or all(p % (power * exponent) == 0 for _, p in inner.parts):
                nodes = (node, *inner.nodes)
                yield Spelling(inner.parts, nodes, sign * inner.coefficient, max(rank, inner.rank))


def _power(name: str, inputs: list[ir.Value]) -> tuple[float, int] | None:
    if name == "Pow" and (exponent := array(inputs[1], limit=1)) is not None and exponent.size:
        power = float(exponent.item())
        return (power, exponent.ndim) if power in (-2, -1, -0.5, 0.5, 1, 2, 3, 4) else None
    return {"Sqrt": (0.5, 0), "Reciprocal": (-1, 0), "Neg": (1, 0)}.get(name)


def _merge(parts: tuple[tuple[ir.Value, float], ...]) -> tuple[tuple[ir.Value, float], ...]:
    """Add up the powers of a repeated factor, where they are positive whole numbers."""
    merged: dict[object, tuple[ir.Value, float]] = {}
    for index, (value, power) in enumerate(parts):
        key = value if power > 0 and power == int(power) else index
        merged[key] = value, power + (merged[key][1] if key in merged else 0)
    return tuple(merged.values())


def _rank(value: ir.Value) -> int:
    return 0 if value.const_value is None else len(value.const_value.shape)
