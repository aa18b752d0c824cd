"""Reasoning about symbolic dimensions: bounds, order, and the operations that are not rings."""

import math
from collections.abc import Hashable, Sequence

from fusions.analysis import dims
from fusions.analysis.dims import Atom, Dim, Expr, Shape

LONGEST = 2**31 - 1
"""No axis is longer than this, and no tensor has more elements."""

_MAX_DEPTH, _MAX_ARGUMENTS = 5, 8


class Sizes:
    """What is known about dimensions within one graph.

    A node that would fail for some sizes rules them out: that is *learned*. What a subgraph
    teaches stays in its own `Sizes`, since it may not run.
    """

    def __init__(self, outer: "Sizes | None" = None) -> None:
        self._atoms: dict[Hashable, Expr] = {} if outer is None else outer._atoms
        self._known: dict[Dim, tuple[int, int]] = {} if outer is None else dict(outer._known)
        self._bounds: dict[tuple[Dim, int], tuple[int, int]] = {}
        self._order: dict[tuple[Dim, Dim, int], bool] = {}
        self.learning = False
        self.gave_up = False
        """Whether some answer was less exact than it could have been, had more been known."""
        self.learned_late = False
        self.lessons = 0
        """How often a bound has become tighter."""
        self.narrowable: set[Atom] = set()
        """The lengths of which it may be assumed that they are neither 0 nor huge."""
        self.narrowed: dict[Atom, tuple[int, int]] = {}
        """The bounds that have been assumed for those."""

    def unknown(self, key: Hashable, name: str = "", *, is_inner: bool = True) -> Expr:
        """Return an axis length about which nothing is known; the same one for the same key."""
        if key not in self._atoms:
            atom = Atom(len(self._atoms), name)
            atom.is_inner, self._atoms[key] = is_inner, dims.of(atom)
        return self._atoms[key]

    def bounds(self, dim: Dim, longest: int = LONGEST) -> tuple[int, int]:
        if isinstance(dim, int):
            return dim, dim
        if (found := self._bounds.get((dim, longest))) is None:
            found = self._bounds[dim, longest] = self._work_out_bounds(dim, longest)
        return found

    def _work_out_bounds(self, dim: Expr, longest: int) -> tuple[int, int]:
        low = high = offset = dim.terms.get((), 0)
        for monomial, coefficient in dim.terms.items():
            if monomial:
                ends = [coefficient]
                for atom in monomial:
                    ends = [end * each for each in self._atom_bounds(atom, longest) for end in ends]
                    ends = [min(ends), max(ends)]
                low, high = low + min(ends), high + max(ends)
        if len(dim.terms) > 1:
            for sign in (1, -1):
                if known := self._known.get((dim - offset) * sign):
                    least, most = sorted(end * sign + offset for end in known)
                    low, high = max(low, least), min(high, most)
        return low, high

    def positive(self, dim: Dim) -> bool:
        return self.bounds(dim)[0] > 0

    def at_most(self, a: Dim, b: Dim, effort: int = 2) -> bool:
        """Return whether a <= b can be proved."""
        if isinstance(a, int) and isinstance(b, int):
            return a <= b
        if (found := self._order.get((a, b, effort))) is None:
            found = self._order[a, b, effort] = self._is_never_negative(b - a, effort)
        return found

    def _is_never_negative(self, gap: Dim, effort: int) -> bool:
        if self.bounds(gap)[0] >= 0:
            return True
        for monomial, coefficient in dims.terms(gap).items() if effort else ():
            if len(monomial) != 1:
                continue
            (atom,) = monomial
            rest = gap - dims.of(atom) * coefficient
            proofs = (self.at_most(0, rest + arg * coefficient, effort - 1) for arg in atom.args)
            if atom.op == ("min" if coefficient < 0 else "max"):
                if any(proofs):
                    return True
            elif atom.op in ("min", "max") and all(proofs):
                return True
            elif atom.op == "floordiv":  # Rounding down loses less than the divisor.
                dividend, divisor = atom.args
                least = dividend - (divisor - 1) if coefficient > 0 else dividend
                if self.at_most(0, (rest + 1) * divisor - 1 + least * coefficient, effort - 1):
                    return True
        return False

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if self.at_most(a, b):
            return a
        return b if self.at_most(b, a) else self._apply("min", a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if self.at_most(a, b):
            return b
        return a if self.at_most(b, a) else self._apply("max", a, b)

    def floordiv(self, dividend: Dim, divisor: int) -> Dim:
        """Divide by a positive number, rounding down."""
        whole = dims.from_terms({m: c // divisor for m, c in dims.terms(dividend).items()})
        rest = dividend - whole * divisor
        if isinstance(rest, int):
            return whole
        offset = rest.terms.get((), 0)
        if (shared := math.gcd(divisor, *dims.terms(rest - offset).values())) > 1:
            return whole + self.floordiv(self.floordiv(rest, shared), divisor // shared)
        if (inner := dims.as_atom(rest - offset)) is not None and inner.op == "floordiv":
            first = dims.number(inner.args[1])
            return whole + self.floordiv(inner.args[0] + offset * first, first * divisor)
        if divisor > 2 and (part := dims.divide(rest - offset, divisor - 1)) is not None:
            return (
                whole + part - self.floordiv(part + (divisor - 1 - offset), divisor)
            )  # Rounds up.
        return whole + self._apply("floordiv", rest, divisor)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        """Return the length that two axes give when they do broadcast."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return a if isinstance(a, int) else b
        for part, whole in ((a, b), (b, a)):
            atom = dims.as_atom(part)
            if atom is not None and atom.op == "min" and whole in atom.args:
                cap = atom.args[1 - atom.args.index(whole)]
                if isinstance(cap, int) and cap > 1:
                    self.learn(whole, high=cap)
        for part, whole in ((a, b), (b, a)):
            if self.bounds(whole)[0] > 1 or (self.positive(part) and self.at_most(part, whole)):
                return whole
        members = dict.fromkeys(each for dim in (a, b) for each in _broadcast_members(dim))
        return self._apply("broadcast", *members)

    def broadcast_shapes(self, shapes: Sequence[Shape]) -> Shape:
        longest = max(shapes, key=len)
        merged = list(longest)
        for shape in shapes:
            for axis, dim in enumerate(shape, len(merged) - len(shape)):
                if dim is not merged[axis]:
                    merged[axis] = self.broadcast(merged[axis], dim)
        return tuple(merged)

    def learn(self, length: Dim, low: int = 0, high: int = LONGEST) -> None:
        """Note bounds on an axis length that hold in every run that succeeds."""
        before = self.bounds(length)
        if not self.learning or isinstance(length, int) or (before[0] >= low and before[1] <= high):
            return
        self._narrow(length, max(low, before[0]), min(high, before[1]))
        if min(length.terms.values()) < 0 or any(atom.op for atom in dims.atoms(length)):
            return
        for monomial in length.terms:
            for atom in monomial:
                least = min(low, 1) if len(length.terms) == 1 else 0
                self._narrow(dims.of(atom), least, high if len(monomial) == 1 else LONGEST)

    def assume_positive(self, length: Dim) -> bool:
        """Take the inputs' axes in a length not to be empty, if it is then sure not to be 0."""
        free = dims.leaves(length) & self.narrowable if self.learning else set()
        trial = Sizes(self)
        for atom in free:
            trial._narrow(dims.of(atom), 1, LONGEST)
        if not trial.positive(length):
            return False
        for atom in sorted(free):
            self._assume(atom, 1, LONGEST)
        return True

    def assume_within(self, number: Dim, most: int) -> bool:
        """Take the inputs' axes in a number to be so short that it stays within a magnitude."""
        if max(map(abs, self.bounds(number))) <= most:
            return True
        free = dims.leaves(number)
        for longest in (2**bits for bits in range(28, 15, -1)):
            fits = max(map(abs, self.bounds(number, longest))) <= most
            if fits and self.learning and free <= self.narrowable:
                for atom in sorted(free):
                    self._assume(atom, 0, longest)
                return True
        return False

    def _assume(self, atom: Atom, low: int, high: int) -> None:
        least, most = self.bounds(dims.of(atom))
        if low > least or high < most:
            least, most = self.narrowed.get(atom, (0, LONGEST))
            self.narrowed[atom] = max(low, least), min(high, most)
            self._narrow(dims.of(atom), low, high)

    def _narrow(self, length: Expr, low: int, high: int) -> None:
        offset = length.terms.get((), 0)
        known = self._known.get(length - offset)
        low, high = low - offset, high - offset
        narrowed = (max(low, known[0]), min(high, known[1])) if known else (low, high)
        self.lessons += narrowed != known
        self.learned_late |= self.gave_up and narrowed != known
        self._known[length - offset] = narrowed
        self._bounds.clear()
        self._order.clear()

    def _atom_bounds(self, atom: Atom, longest: int) -> tuple[int, int]:
        low, high = 0, longest
        if atom.op:
            lows, highs = zip(*(self.bounds(arg, longest) for arg in atom.args))
            if atom.op == "floordiv":
                low, high = lows[0] // lows[1], highs[0] // lows[1]
            elif atom.op == "broadcast":
                low, high = max(0, min(lows)), max(highs)
            else:
                pick = min if atom.op == "min" else max
                low, high = pick(lows), pick(highs)
        least, most = self._known.get(dims.of(atom), (low, high)) if self._known else (low, high)
        return max(low, least), min(high, most)

    def _apply(self, op: str, *args: Dim) -> Dim:
        self.gave_up = True
        key = (op, args if op == "floordiv" else frozenset(args))
        if key not in self._atoms:
            atom = Atom(len(self._atoms), "", op, args)
            unwieldy = atom.depth > _MAX_DEPTH or len(args) > _MAX_ARGUMENTS
            if unwieldy and self.bounds(dims.of(atom))[0] >= 0:
                return self.unknown(key)
            self._atoms[key] = dims.of(atom)
        return self._atoms[key]


def _broadcast_members(dim: Dim) -> tuple[Dim, ...]:
    atom = dims.as_atom(dim)
    return atom.args if atom is not None and atom.op == "broadcast" else (dim,)
