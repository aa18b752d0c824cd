"""What a form is written with: dice that know about lengths, tensors and one operator."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper

from fusions.analysis.schemas import Signature
from fusions.graph import MICROSOFT, Type
from fusions.probe.case import Case, Recipe, content_of
from fusions.probe.dice import Dice

Lengths = Sequence[int]

LENGTHS: Lengths = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96)
LENGTHS = (*LENGTHS, 127, 128, 129, 192, 255, 256, 257, 384, 513, 1025)
"""Around every vector width, tile and workgroup."""

_ELEMENTS = 20_000
_MOST_GROUPS, _GROUP = 65_535, 64
"""A dispatch has at most so many workgroups in one direction, usually of so many threads."""


class Twist(enum.Enum):
    """What is extreme about a case. Each value is its share of all cases."""

    NONE = 0.7925
    LARGE_VALUES = 0.12
    EMPTY = 0.07
    MANY_ROWS = 0.016
    MANY_ELEMENTS = 0.0015


class Operand(NamedTuple):
    dtype: Type
    shape: Lengths
    recipe: Recipe
    is_constant: bool


@dataclasses.dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    opset: int
    """Of the standard domain."""
    signature: Signature
    dtype: Type
    """Of the first input, for most operators."""


class Draft:
    def __init__(self, dice: Dice, operator: Operator) -> None:
        self.dice, self._operator = dice, operator
        self.op, self.opset, self.dtype = operator.name, operator.opset, operator.dtype
        self.twist = list(Twist)[dice.weighted([each.value for each in Twist])]
        self._is_loose = self.twist in (Twist.NONE, Twist.LARGE_VALUES) and dice.chance(0.3)
        self._is_twisted = False

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point()

    def takes(self, name: str) -> bool:
        """Return whether the operator has such an input or attribute in this opset."""
        signature = self._operator.signature
        return name in signature.positions or name in signature.attributes

    # Sizes

    def length(self, most: int = LENGTHS[-1], least: int = 1) -> int:
        """The short lengths are the likelier."""
        most = min(most, 4) if self.twist in (Twist.MANY_ROWS, Twist.MANY_ELEMENTS) else most
        options = [each for each in LENGTHS if least <= each <= most] or [least]
        return options[self.dice.weighted([1 / (8 + at) for at in range(len(options))])]

    def rows(self, most: int = 9) -> int:
        """Return a length that the operator treats as a batch. Only one of them is extreme."""
        extremes = {Twist.EMPTY: 0, Twist.MANY_ROWS: _MOST_GROUPS + 2}
        if self._is_twisted or self.twist not in extremes:
            return self.length(most)
        self._is_twisted = True
        return extremes[self.twist]

    def rank(self, least: int = 0, most: int = 6) -> int:
        shares = (0.3, 1, 2, 2, 2, 0.7, 0.3)
        return least + self.dice.weighted(shares[least : most + 1])

    def shape(self, rank: int, elements: int = _ELEMENTS) -> list[int]:
        """Any axis may be the long one, or the empty one."""
        shape = [1] * rank
        order = self.dice.shuffled(range(rank))
        for axis in order:
            shape[axis] = self.length(elements // math.prod(shape))
        is_whole = elements == _ELEMENTS
        if rank and self.twist is Twist.MANY_ELEMENTS and is_whole and not self._is_twisted:
            self._is_twisted = True
            shape[order[0]] *= _MOST_GROUPS * _GROUP // math.prod(shape) + 2
        elif rank and not (self.twist is Twist.NONE or self.twist is Twist.LARGE_VALUES):
            shape[order[0]] = self.rows()
        return shape

    def broadcast_to(self, shape: Lengths) -> list[int]:
        """Return a shape that broadcasts to this one."""
        if self.dice.chance(0.6):
            kept = shape[self.dice.between(0, len(shape)) :]
            return [1 if self.dice.chance(0.35) else length for length in kept]
        return list(shape)

    def axis(self, rank: int) -> int:
        return self.spelt(self.dice.between(0, rank - 1), rank)

    def axes(self, rank: int, least: int = 1) -> list[int]:
        chosen = self.dice.shuffled(range(rank))[: self.dice.between(least, rank)]
        return [self.spelt(axis, rank) for axis in chosen]

    def spelt(self, axis: int, rank: int) -> int:
        return axis - rank if self.opset >= 11 and self.dice.chance(0.3) else axis

    # Operands

    def data(
        self,
        shape: Lengths,
        low: float = -2,
        high: float = 2,
        *,
        dtype: Type | None = None,
        large: float = 1,
    ) -> Operand:
        """`large` is the factor by which its values may grow."""
        dtype = dtype or self.dtype
        factor = large if self.twist is Twist.LARGE_VALUES else 1
        if dtype.is_floating_point():
            bounds = [low * factor, high * factor]
            if factor > 1 and self.dice.chance() and high > 0:
                bounds[0] = bounds[1] / 4  # So that terms do not cancel in a sum.
        elif dtype == Type.BOOL:
            bounds = [0, 1]
        else:
            least = max(math.ceil(low * 4 * factor), int(dtype.min))
            bounds = [least, min(math.floor(high * 4 * factor), int(dtype.max))]
        return Operand(dtype, shape, {"shape": list(shape), "range": bounds}, is_constant=False)

    def weight(
        self, shape: Lengths, low: float = -1, high: float = 1, *, dtype: Type | None = None
    ) -> Operand:
        """Kernels treat constants in ways of their own, so it may be one or not."""
        is_constant = math.prod(shape) <= _ELEMENTS and self.dice.chance(0.7)
        return self.data(shape, low, high, dtype=dtype)._replace(is_constant=is_constant)

    def integers(self, shape: Lengths, low: int, high: int, dtype: Type = Type.INT64) -> Operand:
        recipe = {"shape": list(shape), "range": [low, max(low, high)]}
        return Operand(
            dtype, shape, recipe, math.prod(shape) <= _ELEMENTS and self.dice.chance(0.3)
        )

    def given(self, values: npt.ArrayLike, dtype: Type, *, is_constant: bool = True) -> Operand:
        content = np.asarray(values)
        recipe = {"shape": list(content.shape), "values": content.ravel().tolist()}
        return Operand(dtype, content.shape, recipe, is_constant)

    # The case

    def node(
        self,
        *first: Operand | None,
        outputs: int | Sequence[bool] = 1,
        truth: str | None = None,
        **named: Any,
    ) -> Case:
        """Each keyword becomes an input or an attribute, or nothing if this opset has neither.

        `truth` spells the operator out, in lines of ONNX text that use the names of its arguments.
        """
        signature = self._operator.signature
        slots, attributes = list(first), {}
        for name, given in named.items():
            if given is not None and name in signature.positions:
                slots += [None] * (signature.positions[name] + 1 - len(slots))
                slots[signature.positions[name]] = self._as_operand(given)
            elif given not in (None, []) and name in signature.attributes:
                attributes[name] = given
        while slots and slots[-1] is None:
            slots.pop()
        present = [True] * outputs if isinstance(outputs, int) else list(outputs)
        while not present[-1]:
            present.pop()
        inputs = _names(signature.inputs, [slot is not None for slot in slots])
        results = _names(signature.outputs, present)
        operands = {name: slot for name, slot in zip(inputs, slots) if slot is not None}
        results = [f"{name}_out" if name in operands else name for name in results]
        node = helper.make_node(
            self.op, inputs, results, domain=self._operator.domain, **attributes
        )
        spelt = truth and list(map(onnx.parser.parse_node, truth.strip().splitlines()))
        return Case(
            self._model([node], operands, results),
            {name: each.recipe for name, each in operands.items() if not each.is_constant},
            self._model(spelt, operands, results) if spelt else None,
        )

    def _as_operand(self, given: Any) -> Operand:
        """A number has the type of the data; a list holds sizes or axes, or else scales."""
        if isinstance(given, Operand):
            return given
        if not isinstance(given, list):
            return self.given(given, self.dtype)
        is_float = any(isinstance(each, float) for each in given)
        return self.given(given, Type.FLOAT if is_float else Type.INT64)

    def _model(
        self, nodes: list[onnx.NodeProto], operands: dict[str, Operand], results: list[str]
    ) -> onnx.ModelProto:
        outputs = [onnx.ValueInfoProto(name=name) for name in results if name]
        graph = helper.make_graph(nodes, "probe", [], outputs)
        generator = np.random.default_rng(1)
        for name, (dtype, shape, recipe, is_constant) in operands.items():
            if is_constant:
                content = content_of(recipe, dtype.numpy(), generator)
                graph.initializer.append(helper.make_tensor(name, dtype, shape, content))
            else:
                declared = self._declared(shape, next(iter(operands.values())).shape, graph)
                graph.input.append(helper.make_tensor_value_info(name, dtype, declared))
        domains = {"": self.opset} | ({MICROSOFT: 1} if self._operator.domain else {})
        imports = [helper.make_opsetid(*each) for each in domains.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def _declared(
        self, shape: Lengths, first: Lengths, graph: onnx.GraphProto
    ) -> Sequence[int | str]:
        """Exports leave the batch and the sequence or the image free, but not the channels."""
        if not self._is_loose or graph.input or shape is not first:
            return shape
        is_image = any(map(self.takes, ("kernel_shape", "mode"))) or "Pool" in self.op
        fixed = 1 if is_image else len(shape) - 1
        return [length if axis == fixed else f"n{axis}" for axis, length in enumerate(shape)]


def _names(formals: Sequence[tuple[str, str]], present: Sequence[bool]) -> list[str]:
    """The last formal argument may stand for any number of them."""
    last = len(formals) - 1
    return [
        (formals[at][0] if at <= last else f"{formals[last][0]}{at}") if is_there else ""
        for at, is_there in enumerate(present)
    ]
