"""Patterns, written as formulas: `x * 0.5 * (1 + op.Erf(x / sqrt(2)))`.

Sums and products match in any order and grouping. `a | b` matches either. A pattern that
appears twice stands for the same value both times.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.operators import COMMUTATIVE
from fusions.analysis.schemas import signature_of
from fusions.graph import FLOATS, Type, attributes, constant, kind, operands, producer_kinds, scalar
from fusions.rewrite.spellings import Spelling, kinds_behind, products, sums

_ARITHMETIC = frozenset({"Add", "Sub", "Sum", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg"})

# How far a constant may be from its formula: exporters print five digits, and fp16 has three.
_TOLERANCE = {Type.FLOAT: 4e-6, Type.FLOAT16: 1e-3, Type.BFLOAT16: 8e-3}


class Binding(NamedTuple):
    """A match in progress."""

    facts: Facts
    values: Mapping[Pattern, ir.Value]
    numbers: Mapping[Pattern, float]
    nodes: tuple[ir.Node, ...] = ()
    rank: int = 0
    """The highest rank among the one-element constants that were read as numbers."""
    flaw: str | None = None
    """Why this is only a near miss."""

    def including(self, nodes: tuple[ir.Node, ...], rank: int = 0) -> Binding:
        return Binding(*self[:3], self.nodes + nodes, max(self.rank, rank), self.flaw)

    def giving(self, pattern: Pattern, value: ir.Value) -> Binding:
        return Binding(self.facts, {**self.values, pattern: value}, *self[2:])


class Pattern:
    roots: frozenset[str] | None = None
    """The operators that can end a match; None for any."""
    needs: frozenset[str] = frozenset()
    """Operators that every match contains."""

    def may_end_in(self, node: ir.Node, facts: Facts) -> bool:
        """Rule out most nodes at a glance, before anything is bound."""
        return True

    def match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        if self in binding.values:
            if binding.values[self] is value:
                yield binding
        else:
            yield from self._match(value, binding.giving(self, value))

    def _match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        yield binding

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __add__(self, other: Operand) -> Pattern:
        return _Sum([*_terms(self, 1), *_terms(other, 1)])

    def __sub__(self, other: Operand) -> Pattern:
        return _Sum([*_terms(self, 1), *_terms(other, -1)])

    def __rsub__(self, other: float) -> Pattern:
        return _Number(other) - self

    def __mul__(self, other: Operand) -> Pattern:
        return _Product([*_factors(self, 1), *_factors(other, 1)])

    def __truediv__(self, other: Operand) -> Pattern:
        return _Product([*_factors(self, 1), *_factors(other, -1)])

    def __rtruediv__(self, other: float) -> Pattern:
        return _Number(other) / self

    def __pow__(self, power: float) -> Pattern:
        return _Product(_factors(self, power) if power == int(power) else [(self, power)])

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Pattern | float
Parts = list[tuple[Pattern, float]]


def var() -> Pattern:
    """Match any value."""
    return Pattern()


def number() -> Pattern:
    """Match a float constant of one element. In a product, match the whole coefficient."""
    return _Number(None)


def whole(pattern: Pattern) -> Pattern:
    """Keep a sum or a product in one piece inside another, so that it stands for one value."""
    return _Either(pattern)


def any_op(*kinds: str, where: Callable[[ir.Node, Facts], object] | None = None) -> Pattern:
    """Match any node of these kinds, or any node at all, whatever its inputs and attributes.

    `where` narrows that by a quick test, which spares the rule most nodes.
    """
    return _Op(kinds, (...,), {}, where)


class _Operators:
    """`op.Erf(x)` matches a node with exactly these inputs, and attributes at their defaults.

    Give attributes as keywords to demand other values. End with `...` to accept any further
    inputs and attributes, which the rule must then look at.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def __getattr__(self, name: str) -> Callable[..., Pattern]:
        return lambda *inputs, **demands: _Op((self._prefix + name,), inputs, demands)

    @property
    def ms(self) -> _Operators:
        return _Operators("com.microsoft.")


op = _Operators()


class _Number(Pattern):
    def __init__(self, wanted: float | None) -> None:
        self.wanted = wanted

    def _match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        tensor, found = constant(value), scalar(value)
        if tensor is not None and tensor.size == 1 and tensor.dtype.is_integer():
            found = tensor.numpy().item()
        if tensor is not None and found is not None:
            yield self.compare(found, tensor.dtype, binding.including((), len(tensor.shape)))

    def compare(self, found: float, dtype: Type | None, binding: Binding) -> Binding:
        if self.wanted is None:
            return binding._replace(numbers={**binding.numbers, self: found})
        if math.isclose(found, self.wanted, rel_tol=_tolerance(self.wanted, dtype)):
            return binding
        return binding._replace(flaw=f"a constant is {found:.7g}, not {self.wanted:.7g}")


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices
        first, last = choices[0], choices[-1]
        self.roots = first.roots and last.roots and first.roots | last.roots
        self.needs = first.needs & last.needs

    def may_end_in(self, node: ir.Node, facts: Facts) -> bool:
        return any(choice.may_end_in(node, facts) for choice in self.choices)

    def _match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        for choice in self.choices:
            yield from choice.match(value, binding)


class _Op(Pattern):
    def __init__(
        self,
        kinds: Sequence[str],
        inputs: Sequence[Operand | EllipsisType],
        demands: dict[str, Any],
        where: Callable[[ir.Node, Facts], object] | None = None,
    ) -> None:
        self.where = where
        self.roots = frozenset(kinds) or None
        self.open = ... in inputs
        self.inputs = [_pattern(each) for each in inputs if not isinstance(each, EllipsisType)]
        self.demands = {k: tuple(v) if isinstance(v, list) else v for k, v in demands.items()}
        own = kinds if len(kinds) == 1 else ()
        self.needs = frozenset(own).union(*(each.needs for each in self.inputs))
        self.producers = [each.roots for each in self.inputs if each.roots]

    def may_end_in(self, node: ir.Node, facts: Facts) -> bool:
        if self.roots and kind(node) not in self.roots:
            return False
        for roots in self.producers:
            if roots.isdisjoint(producer_kinds(node)):
                return False
        return self.where is None or bool(self.where(node, facts))

    def _match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        node = value.producer()
        if node is None or value.index() or not self.may_end_in(node, binding.facts):
            return
        given = [each for each in node.inputs[: len(self.inputs)] if each is not None]
        if len(given) < len(self.inputs) or not (self.open or len(operands(node)) == len(given)):
            return
        binding = binding.including((node,))
        if flaw := self._attribute_flaw(node, binding.facts):
            binding = binding._replace(flaw=flaw)
        yield from _match_all(self.inputs, given, binding)
        if node.op_type in COMMUTATIVE and len(given) == 2:
            yield from _match_all(self.inputs, given[::-1], binding)

    def _attribute_flaw(self, node: ir.Node, facts: Facts) -> str | None:
        if not self.demands and (self.open or not node.attributes):
            return None
        signature, found = signature_of(node, facts.model), attributes(node)
        for name in self.demands if self.open else {**found, **self.demands}:
            default = signature and signature.default(name)
            have, want = found.get(name, default), self.demands.get(name, default)
            have = tuple(have) if isinstance(have, list) else have
            if not _agree(have, want):
                return f"{node.op_type} has {name}={have}, not {want}"
        return None


class _Flat(Pattern):
    """A sum or a product, each of whose parts has a sign or a power."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.needs = frozenset().union(*(part.needs for part, _ in parts))
        self.among = [
            part.roots for part, _ in parts if part.roots and not part.roots & _ARITHMETIC
        ]

    def may_end_in(self, node: ir.Node, facts: Facts) -> bool:
        if kind(node) not in (self.roots or ()):
            return False
        found = kinds_behind(node, self.roots or ()) if self.among else set()
        return not any(map(found.isdisjoint, self.among))

    def _pair(self, parts: Parts, spelling: Spelling, binding: Binding) -> Iterator[Binding]:
        if len(spelling.parts) != len(parts):
            return
        patterns, weights = [part for part, _ in parts], [weight for _, weight in parts]
        for order in itertools.permutations(spelling.parts):
            if weights == [weight for _, weight in order]:
                yield from _match_all(patterns, [value for value, _ in order], binding)


class _Sum(_Flat):
    roots = frozenset({"Add", "Sub", "Sum"})

    def _match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        for spelling in sums(value, len(self.parts)):
            yield from self._pair(self.parts, spelling, binding.including(spelling.nodes))


class _Product(_Flat):
    roots = frozenset({"Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Neg"})

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.coefficient = _Number(1.0)
        powers: dict[Pattern, float] = {}
        for part, power in parts:
            if not isinstance(part, _Number):
                powers[part] = powers.get(part, 0) + power
            elif part.wanted is None:
                self.coefficient = part
            elif self.coefficient.wanted is not None:
                self.coefficient.wanted *= part.wanted**power
        self.factors = list(powers.items())

    def _match(self, value: ir.Value, binding: Binding) -> Iterator[Binding]:
        dtype = binding.facts[value].dtype
        if dtype not in FLOATS:  # Integer division does not regroup.
            return
        for spelling in products(value, len(self.factors)):
            if spelling.nodes and len(spelling.parts) == len(self.factors):
                extended = binding.including(spelling.nodes, spelling.rank)
                extended = self.coefficient.compare(spelling.coefficient, dtype, extended)
                yield from self._pair(self.factors, spelling, extended)


def _agree(have: object, want: object) -> bool:
    """A float attribute is held in fp32, and may be as far from its formula as a constant."""
    if isinstance(have, float) and isinstance(want, int | float):
        return math.isclose(have, want, rel_tol=_tolerance(want, Type.FLOAT))
    if isinstance(have, tuple) and isinstance(want, tuple) and len(have) == len(want):
        return all(map(_agree, have, want))
    return have == want


def _tolerance(wanted: float, dtype: Type | None) -> float:
    """A number that every type holds exactly has no excuse for being near."""
    exact = float(wanted * 256).is_integer()
    return 1e-15 if exact else _TOLERANCE.get(dtype or Type.DOUBLE, 1e-15)


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[ir.Value], binding: Binding
) -> Iterator[Binding]:
    if not patterns:
        yield binding
        return
    for extended in patterns[0].match(values[0], binding):
        yield from _match_all(patterns[1:], values[1:], extended)


def _pattern(operand: Operand) -> Pattern:
    return operand if isinstance(operand, Pattern) else _Number(operand)


def _terms(operand: Operand, sign: float) -> Parts:
    parts = operand.parts if isinstance(operand, _Sum) else [(_pattern(operand), 1)]
    return [(part, weight * sign) for part, weight in parts]


def _factors(operand: Operand, power: float) -> Parts:
    parts = operand.parts if isinstance(operand, _Product) else [(_pattern(operand), 1)]
    return [(part, weight * power) for part, weight in parts]
