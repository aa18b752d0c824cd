"""Where one element of a tensor comes from, in a form that can be compared with another's."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from fusions.analysis.dims import Dim, Unknowable
from fusions.analysis.fact import Site
from fusions.analysis.facts import Facts
from fusions.analysis.operators import UNARY
from fusions.analysis.positions import Reader, coordinates
from fusions.graph import attributes, kind, operands

Term = tuple[Hashable, ...]
"""A value and a position in it; or a unary operator, its attributes and another term."""


def negated(term: Dim | Term) -> Term:
    return "Neg", "{}", term


def along_last_axis(facts: Facts, width: int, *values: ir.Value) -> list[list[Dim | Term]]:
    """Return the terms of one row of each value. Equal terms are equal numbers, in any row."""
    outer = coordinates(len(facts[values[0]].shape or ()) - 1)
    return [[_Terms(facts).element(v, [*outer, at]) for at in range(width)] for v in values]


class _Terms(Reader[Term]):
    def element(self, value: ir.Value, at: Sequence[Dim]) -> Dim | Term:
        try:
            return super().element(value, at)
        except Unknowable:
            return self._leaf(value, at)

    def _leaf(self, value: ir.Value, at: Sequence[Dim]) -> Term:
        return value, *(0 if length == 1 else each for each, length in zip(at, self._shape(value)))

    def _computed(self, site: Site, value: ir.Value, at: Sequence[Dim]) -> Term:
        if (name := kind(site.node)) not in UNARY:
            raise Unknowable
        return name, repr(attributes(site.node)), self.element(operands(site.node)[0], at)
