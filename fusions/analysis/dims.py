"""Symbolic dimensions: polynomials with integer coefficients over opaque atoms."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping


class Unknowable(Exception):
    """Raised where a fact that is needed is not known, or a node is malformed."""


class Atom:
    """An unknown axis length, or `op` ("min", "max", "floordiv", "broadcast") of `args`."""

    __slots__ = ("args", "depth", "index", "is_inner", "leaves", "name", "op")

    def __init__(self, index: int, name: str, op: str = "", args: tuple[Dim, ...] = ()) -> None:
        self.index, self.name, self.op, self.args = index, name, op, args
        self.is_inner = True
        """Whether it is anything else than the length of an input's axis."""
        self.leaves: frozenset[Atom] = frozenset().union(*map(leaves, args)) or frozenset({self})
        self.depth: int = max((a.depth + 1 for arg in args for a in atoms(arg)), default=0)

    def __lt__(self, other: Atom) -> bool:
        return self.index < other.index

    def __repr__(self) -> str:
        if self.op:
            return f"{self.op}({', '.join(map(repr, self.args))})"
        return self.name or f"?{self.index}"


type Monomial = tuple[Atom, ...]
type Terms = dict[Monomial, int]


class Expr:
    """A polynomial that is not a constant. Equal polynomials compare equal."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        def term(monomial: Monomial, coefficient: int) -> str:
            number = [] if coefficient == 1 and monomial else [str(coefficient)]
            return "*".join([*number, *map(repr, monomial)])

        return " + ".join(term(*each) for each in ordered_terms(self))


type Dim = int | Expr
type Shape = tuple[Dim, ...]


@functools.lru_cache(maxsize=4096)  # The layers of a model do the same arithmetic.
def _sum(left: Expr, right: Dim) -> Dim:
    total = dict(left.terms)
    for monomial, coefficient in terms(right).items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return from_terms(total) if right else left


@functools.lru_cache(maxsize=4096)
def _product(left: Expr, right: Dim) -> Dim:
    total: Terms = {}
    for first, a in left.terms.items():
        for second, b in terms(right).items():
            monomial = tuple(sorted(first + second))
            total[monomial] = total.get(monomial, 0) + a * b
    return left if right == 1 else from_terms(total)


def terms(dim: Dim) -> Terms:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): dim} if dim else {}


def ordered_terms(dim: Dim) -> list[tuple[Monomial, int]]:
    """Return the terms in graded order, the leading one first."""
    return sorted(terms(dim).items(), key=lambda term: (-len(term[0]), term[0]))


def from_terms(found: Terms) -> Dim:
    found = {monomial: coefficient for monomial, coefficient in found.items() if coefficient}
    return Expr(found) if any(found) else found.get((), 0)


def of(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def atoms(dim: Dim) -> list[Atom]:
    return [atom for monomial in terms(dim) for atom in monomial]


def leaves(dim: Dim) -> set[Atom]:
    """Return the unknown axis lengths on which a dimension depends."""
    return {leaf for atom in atoms(dim) for leaf in atom.leaves}


def is_unwieldy(dim: Dim) -> bool:
    """Return whether a formula is so long that following it would take more than linear time."""
    return isinstance(dim, Expr) and (len(dim.terms) > 16 or max(map(len, dim.terms)) > 8)


def as_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, int) or len(dim.terms) > 1:
        return None
    ((monomial, coefficient),) = dim.terms.items()
    return monomial[0] if len(monomial) == coefficient == 1 else None


def product(factors: Iterable[Dim]) -> Dim:
    number = 1
    symbolic: Dim = 1
    for factor in factors:
        if isinstance(factor, int):
            number *= factor
        else:
            symbolic = factor * symbolic
            if isinstance(symbolic, Expr) and len(symbolic.terms) > 1024:
                raise Unknowable
    return symbolic * number


@functools.lru_cache(maxsize=4096)
def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the quotient if the polynomials divide exactly."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    lead, lead_coefficient = ordered_terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = ordered_terms(dividend)[0]
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % lead_coefficient:
            return None
        step = from_terms({tuple(rest): coefficient // lead_coefficient})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def static(shape: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """Return the dimensions if all of them are numbers."""
    if shape is None:
        return None
    numbers = []
    for dim in shape:
        if not isinstance(dim, int):
            return None
        numbers.append(dim)
    return tuple(numbers)


def number(dim: Dim | None) -> int:
    if not isinstance(dim, int):
        raise Unknowable
    return dim


def evaluate(dim: Dim, lengths: Mapping[Atom, int]) -> int:
    """Compute a dimension, given the length of each unknown axis in it."""

    def value(atom: Atom) -> int:
        if not atom.op:
            return lengths[atom]
        args = [evaluate(arg, lengths) for arg in atom.args]
        if atom.op == "floordiv":
            return args[0] // args[1]
        if atom.op == "broadcast":
            return next((arg for arg in args if arg != 1), 1)
        return min(args) if atom.op == "min" else max(args)

    return sum(c * math.prod(map(value, monomial)) for monomial, c in terms(dim).items())
