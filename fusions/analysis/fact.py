"""What is known about one value, and the view of a node that inference rules get."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Shape
from fusions.analysis.schemas import Signature
from fusions.analysis.sizes import Sizes
from fusions.graph import Type, attribute

MAX_ITEMS = 64


class Fact(NamedTuple):
    dtype: Type | None = None
    shape: Shape | None = None
    items: Shape | None = None
    """The elements of a small integer or boolean tensor of rank 0 or 1."""
    container: bytes | None = None
    """The serialized type of a sequence, map or optional, which has none of the above."""

    def joined(self, other: "Fact") -> "Fact":
        """Combine two facts about the same content, keeping the plainer of each dimension."""
        if self == other:
            return self
        shape, items = _plainer(self.shape, other.shape), _plainer(self.items, other.items)
        return Fact(self.dtype or other.dtype, shape, items, self.container or other.container)


UNKNOWN = Fact()


def _plainer(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return b if a is None else a

    def obscurity(dim: Dim) -> tuple[int, bool]:
        return sum(not atom.name for atom in dims.atoms(dim)), not isinstance(dim, int)

    return tuple(min(pair, key=obscurity) for pair in zip(a, b))


class Unknowable(Exception):
    """Raised by an inference rule that lacks a fact which it needs."""


class Site:
    """A node, with what is known about its inputs."""

    __slots__ = ("facts", "node", "signature", "sizes")

    def __init__(
        self, node: ir.Node, facts: Sequence[Fact | None], signature: Signature, sizes: Sizes
    ) -> None:
        self.node, self.facts, self.signature, self.sizes = node, facts, signature, sizes

    def fact(self, index: int) -> Fact | None:
        return self.facts[index] if index < len(self.facts) else None

    def shape(self, index: int = 0) -> Shape:
        fact = self.fact(index)
        if fact is None or fact.shape is None:
            raise Unknowable
        return fact.shape

    def items(self, index: int) -> Shape:
        fact = self.fact(index)
        if fact is None or fact.items is None:
            raise Unknowable
        return fact.items

    def present(self) -> list[int]:
        return [index for index, fact in enumerate(self.facts) if fact is not None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def argument(self, name: str) -> Shape | None:
        """Return a list that is an attribute in some opsets and an input in others, if given."""
        index = self.signature.positions.get(name)
        if index is None:
            given = self.attribute(name)
            return None if given is None else tuple(given)
        return None if self.fact(index) is None else self.items(index)

    def numbers(self, name: str) -> tuple[int, ...] | None:
        given = self.argument(name)
        if given is not None and dims.static(given) is None:
            raise Unknowable
        return dims.static(given)

    def axis(self, default: int | None, rank: int) -> int:
        return normalize(self.attribute("axis", default), rank)

    def axes(self, rank: int) -> list[int] | None:
        given = self.numbers("axes")
        return None if given is None else [normalize(axis, rank) for axis in given]

    def unknown(self, axis: int, output: int = 0) -> Dim:
        """Return a name for the length of one of this node's output axes."""
        self.sizes.gave_up = True
        return self.sizes.unknown((self.node.outputs[output], axis))


def normalize(axis: int | None, rank: int) -> int:
    if axis is None or not -rank <= axis < rank:
        raise Unknowable
    return axis % rank


def register(table: dict[str, Any], *kinds: str) -> Callable[[Any], Any]:
    """Return a decorator that enters a rule in a table under several operators."""

    def enter(function: Any) -> Any:
        table.update(dict.fromkeys(kinds, function))
        return function

    return enter
