"""What is known about one value, and the view of a node that inference rules get."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Shape, Unknowable
from fusions.analysis.operators import SIZED_BY_SHAPES
from fusions.analysis.schemas import Signature
from fusions.analysis.sizes import Sizes
from fusions.graph import Type, attribute, attributes, operand, result

MAX_ITEMS = 64
_ABSENT = 1 << 30


class Detour(NamedTuple):
    """The elements of a small tensor that holds sizes, and that is a matrix or of floats."""

    numerators: Shape
    denominator: int = 1
    spelt_as_floats: Shape = ()
    """The whole numbers on the way here, each of which a float must hold exactly."""

    def whole(self, sizes: Sizes) -> Shape:
        """Return what a Cast to integers gives."""
        is_exact = all(sizes.assume_within(each, 2**23) for each in self.spelt_as_floats)
        if not (is_exact and all(sizes.at_most(0, each) for each in self.numerators)):
            sizes.gave_up = True
            raise Unknowable
        return tuple(sizes.floordiv(each, self.denominator) for each in self.numerators)


class Fact(NamedTuple):
    dtype: Type | None = None
    shape: Shape | None = None
    items: Shape | None = None
    """The elements of a small integer or boolean tensor of rank 0 or 1."""
    container: bytes | None = None
    """The serialized type of a sequence, map or optional, which has none of the above."""
    detour: Detour | None = None

    def joined(self, other: "Fact") -> "Fact":
        """Combine two facts about the same content, keeping the plainer of each dimension."""
        if self == other:
            return self
        shape, items = _plainer(self.shape, other.shape), _plainer(self.items, other.items)
        rest = self.container or other.container, self.detour or other.detour
        return Fact(self.dtype or other.dtype, shape, items, *rest)


UNKNOWN = Fact()


def _plainer(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return b if a is None else a

    def obscurity(dim: Dim) -> tuple[int, bool]:
        return sum(not atom.name for atom in dims.atoms(dim)), not isinstance(dim, int)

    return tuple(x if x == y else min(x, y, key=obscurity) for x, y in zip(a, b))


class Site:
    """A node, with what is known about its inputs. An input is given by position or by name."""

    __slots__ = ("facts", "node", "signature", "sizes")

    def __init__(
        self, node: ir.Node, facts: Sequence[Fact | None], signature: Signature, sizes: Sizes
    ) -> None:
        self.node, self.facts, self.signature, self.sizes = node, facts, signature, sizes

    def fact(self, which: int | str = 0) -> Fact | None:
        index = which if isinstance(which, int) else self.signature.positions.get(which, _ABSENT)
        return self.facts[index] if index < len(self.facts) else None

    def has(self, name: str) -> bool:
        return self.fact(name) is not None

    def operand(self, name: str) -> ir.Value | None:
        return operand(self.node, self.signature.positions.get(name, _ABSENT))

    def value(self, name: str) -> ir.Value:
        if (found := self.operand(name)) is None:
            raise Unknowable
        return found

    def result(self, name: str) -> ir.Value | None:
        """Return an optional output."""
        names = [formal for formal, _ in self.signature.outputs]
        return result(self.node, names.index(name)) if name in names else None

    def dtype(self, which: int | str = 0) -> Type:
        fact = self.fact(which)
        if fact is None or fact.dtype is None:
            raise Unknowable
        return fact.dtype

    def shape(self, which: int | str = 0, rank: int | None = None) -> Shape:
        fact = self.fact(which)
        if fact is None or fact.shape is None or rank not in (None, len(fact.shape)):
            raise Unknowable
        return fact.shape

    def length(self, which: int | str, axis: int) -> Dim:
        shape = self.shape(which)
        return shape[normalize(axis, len(shape))]

    def fixed(self, which: int | str, axis: int) -> int:
        return dims.number(self.length(which, axis))

    def items(self, which: int | str) -> Shape:
        fact = self.fact(which)
        if fact is None or fact.items is None:
            raise Unknowable
        return fact.items

    def present(self) -> list[int]:
        return [index for index, fact in enumerate(self.facts) if fact is not None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def count(self, name: str, default: int | None = None) -> int:
        """Return an attribute that must be a positive number."""
        found = self.attribute(name, default)
        if not isinstance(found, int) or found < 1:
            raise Unknowable
        return found

    def flag(self, name: str, default: bool = False) -> bool:
        """Kernels disagree on what other numbers than 0 and 1 mean."""
        if (found := self.attribute(name, default)) not in (0, 1):
            raise Unknowable
        return bool(found)

    def argument(self, name: str) -> Shape | None:
        """Return a list that is an attribute in some opsets and an input in others, if given."""
        if name not in self.signature.positions:
            given = self.attribute(name)
            return tuple(given) if isinstance(given, tuple | list) else None
        return self.items(name) if self.has(name) else None

    def numbers(self, name: str) -> tuple[int, ...] | None:
        given = self.argument(name)
        if (found := dims.static(given)) is None and given is not None:
            raise Unknowable
        return found

    def axis(self, default: int | None, rank: int) -> int:
        return normalize(self.attribute("axis", default), rank)

    def axes(self, rank: int) -> list[int] | None:
        given = self.numbers("axes")
        return None if given is None else [normalize(axis, rank) for axis in given]

    def unknown(self, axis: int, output: int = 0) -> Dim:
        """Return a name for the length of an output axis. Nodes that must agree on it share it."""
        self.sizes.gave_up = True
        return self.sizes.unknown((self._what_decides_lengths(), output, axis))

    def named(self, shape: Sequence[Dim | None], output: int = 0) -> Shape:
        return tuple(self.unknown(i, output) if dim is None else dim for i, dim in enumerate(shape))

    def _what_decides_lengths(self) -> Hashable:
        node = self.node
        if node.op_type not in SIZED_BY_SHAPES:
            return node
        inputs = (
            fact.shape if index == 0 and fact and fact.shape else (fact and fact.items) or value
            for index, (value, fact) in enumerate(zip(node.inputs, self.facts))
        )
        return node.op_type, repr(attributes(node)), len(node.outputs), *inputs


def normalize(axis: int | None, rank: int) -> int:
    if axis is None or not -rank <= axis < rank:
        raise Unknowable
    return axis % rank


def paired(*columns: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Zip lists that have one length in any valid node."""
    if len({len(column) for column in columns}) > 1:
        raise Unknowable
    return zip(*columns)


def register(table: dict[str, Any], *kinds: str) -> Callable[[Any], Any]:
    """Return a decorator that enters a rule in a table under several operators."""

    def enter(function: Any) -> Any:
        table.update(dict.fromkeys(kinds, function))
        return function

    return enter
