"""An element of an integer tensor, as a formula of its position and of the model's sizes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Atom, Dim, Shape, Unknowable
from fusions.analysis.fact import Site
from fusions.analysis.facts import Facts
from fusions.analysis.operators import RESHAPES
from fusions.analysis.shapes import slice_bounds
from fusions.analysis.views import permutation
from fusions.graph import Type, array, kind, operands

RING: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
_MOST_STEPS = 200


def coordinates(rank: int) -> list[Dim]:
    return list(map(_coordinate, range(rank)))


@functools.cache
def _coordinate(axis: int) -> Dim:
    return dims.of(Atom(-2 - axis, f"i{axis}"))


def lost() -> Dim:
    """Return a coordinate about which nothing is known."""
    return dims.of(Atom(-1, ""))


class Reader[E]:
    """Follows a position back through the operators that only move elements."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._steps = facts, 0

    def broadcast(self, value: ir.Value, at: Sequence[Dim], shape: Shape) -> Dim | E:
        own = self._shape(value)
        pairs = list(zip(own[::-1], shape[::-1], at[::-1]))[::-1]
        if len(own) > len(shape):
            raise Unknowable
        return self.element(
            value, [0 if have == 1 else i if have == want else lost() for have, want, i in pairs]
        )

    def element(self, value: ir.Value, at: Sequence[Dim]) -> Dim | E:
        self._steps += 1
        items, node = self._facts[value].items, value.producer()
        if self._steps > _MOST_STEPS:
            raise Unknowable
        if items is not None and len(set(items)) == 1:
            return items[0]
        if node is None:
            return self._leaf(value, at)
        if (site := self._facts.site(node)) is None:
            raise Unknowable
        name, source, at = kind(node), operands(node)[0], list(at)
        if name in ("Identity", "Expand"):
            return self.broadcast(source, at, self._shape(value))
        if name in RESHAPES:
            return self.element(source, _unravelled(at, self._shape(value), site.shape()))
        if name == "Transpose":
            perm = permutation(node, self._facts)
            return self.element(source, [at[perm.index(axis)] for axis in range(len(at))])
        if name == "Range":
            return site.items("start")[0] + at[0] * site.items("delta")[0]
        if name == "Slice":
            for axis, span in slice_bounds(site).items():
                if span is None:
                    raise Unknowable
                at[axis] = span[0] + at[axis] * span[2]
            return self.element(source, at)
        if name == "Tile":
            lengths = zip(at, site.shape(), self._shape(value))
            return self.element(source, [_wrapped(*each) for each in lengths])
        if name == "Split":
            axis, earlier = site.axis(0, len(at)), node.outputs[: value.index()]
            at[axis] += sum(self._shape(each)[axis] for each in earlier)
            return self.element(source, at)
        if name in ("Gather", "GatherND") and array(node.inputs[1]) is not None:
            return self.element(source, _looked_up(site, at))
        return self._joined(site, at) if name == "Concat" else self._computed(site, value, at)

    def _joined(self, site: Site, at: list[Dim]) -> Dim | E:
        axis = site.axis(None, len(at))
        for index, part in enumerate(operands(site.node)):
            if dims.number(at[axis]) < site.fixed(index, axis):
                return self.element(part, at)
            at[axis] -= site.fixed(index, axis)
        raise Unknowable

    def _operands(self, site: Site, value: ir.Value, at: Sequence[Dim]) -> list[Dim | E]:
        return [self.broadcast(each, at, self._shape(value)) for each in operands(site.node)]

    def _leaf(self, value: ir.Value, at: Sequence[Dim]) -> Dim | E:
        raise NotImplementedError

    def _computed(self, site: Site, value: ir.Value, at: Sequence[Dim]) -> Dim | E:
        raise NotImplementedError

    def _shape(self, value: ir.Value) -> Shape:
        if (shape := self._facts[value].shape) is None:
            raise Unknowable
        return shape


class Indices(Reader[Dim]):
    """Reads tensors of indices that depend on no input's content."""

    def _leaf(self, value: ir.Value, at: Sequence[Dim]) -> Dim:
        """Take a constant that rises evenly along each axis."""
        content = array(value)
        if content is None or not content.size or content.dtype.kind != "i":
            raise Unknowable
        fixed = tuple(each if isinstance(each, int) else slice(None) for each in at)
        content, free = content[fixed], [each for each in at if not isinstance(each, int)]
        formula: Dim = int(content.flat[0])
        for axis, coordinate in enumerate(free):
            if len(steps := np.unique(np.diff(content, axis=axis))) > 1:
                raise Unknowable
            formula += coordinate * int(steps.sum())
        return formula

    def _computed(self, site: Site, value: ir.Value, at: Sequence[Dim]) -> Dim:
        name = kind(site.node)
        if self._facts[value].dtype not in (Type.INT32, Type.INT64) or name not in (*RING, "Cast"):
            raise Unknowable
        given = self._operands(site, value, at)
        return given[0] if name == "Cast" else RING[name](*given)


def _wrapped(place: Dim, length: Dim, tiled: Dim) -> Dim:
    if length == tiled:
        return place
    return 0 if length == 1 else dims.number(place) % dims.number(length)


def _looked_up(site: Site, at: list[Dim]) -> list[Dim]:
    """Follow a position through constant indices."""
    indices, shape = np.asarray(array(site.value("indices"))), site.shape()
    if site.attribute("batch_dims"):
        raise Unknowable
    is_plain = site.node.op_type == "Gather"
    first = site.axis(0, len(shape)) if is_plain else 0
    last = first + indices.ndim - (not is_plain)
    found = np.atleast_1d(indices[tuple(map(dims.number, at[first:last]))]).tolist()
    places = [each + length if each < 0 else each for each, length in zip(found, shape[first:])]
    return [*at[:first], *places, *at[last:]]


def _unravelled(at: list[Dim], shape: Shape, source: Shape) -> list[Dim]:
    """Follow a reshape. Axes that it splits or joins lose their positions, unless those are
    numbers."""
    new = [(each, length) for each, length in zip(at, shape) if length != 1]
    old, kept = [length for length in source if length != 1], list[Dim]()
    while new and old and new[0][1] == old[0]:
        kept.append(new.pop(0)[0])
        old.pop(0)
    place, lengths, sizes = (
        dims.static(x) for x in ((p for p, _ in new), (n for _, n in new), old)
    )
    if place and lengths and sizes and math.prod(lengths) == math.prod(sizes) > 0:
        kept += map(int, np.unravel_index(np.ravel_multi_index(place, lengths, "wrap"), sizes))
    rest = iter(kept)
    return [0 if length == 1 else next(rest, lost()) for length in source]


def split_off(formula: Dim, at: Sequence[Dim]) -> tuple[Dim, list[Dim]]:
    """Return the start of a formula that is linear in some coordinates, and the step of each."""
    steps = []
    for coordinate in at:
        (atom,) = dims.atoms(coordinate)
        own = dims.from_terms({m: c for m, c in dims.terms(formula).items() if atom in m})
        steps.append(dims.divide(own, coordinate) or 0)
        formula -= own
    if any(atom.index < 0 for each in (formula, *steps) for atom in dims.atoms(each)):
        raise Unknowable
    return formula, steps
