"""What a rule is given: the match, what is known about it, and the means to replace it."""

from collections.abc import Mapping
from typing import TypeVar

import onnx_ir as ir

from fusions.analysis.dims import Dim, Shape
from fusions.analysis.fact import Fact, Site
from fusions.analysis.ranges import Ranges
from fusions.graph import Type, constant, producer
from fusions.rewrite.builder import Builder, Refusal
from fusions.rewrite.patterns import Binding, Pattern
from fusions.rewrite.workspace import Workspace
from fusions.weights import Tensor

__all__ = ["Match", "Refusal", "Replacement"]

T = TypeVar("T")

Replacement = ir.Value | Mapping[ir.Value, ir.Value] | None
"""What stands for the root's output, or for each of several values. None if nothing applies."""


class Match(Builder):
    def __init__(self, workspace: Workspace, root: ir.Node, binding: Binding | None = None) -> None:
        super().__init__(workspace, root)
        self.binding = binding = binding or Binding(workspace.facts, {}, {})
        self.nodes = dict.fromkeys((root, *binding.nodes))
        """The nodes that the rewrite makes unnecessary. The driver's guards cover these."""
        self.facts, self.target = workspace.facts, workspace.target
        self.sizes = self.facts.sizes(self.graph)
        self.output = root.outputs[0]

    def __getitem__(self, pattern: Pattern) -> ir.Value:
        return self.binding.values[pattern]

    def __contains__(self, pattern: Pattern) -> bool:
        """Return whether a pattern took part; one of two alternatives does not."""
        return pattern in self.binding.values or pattern in self.binding.numbers

    def node(self, pattern: Pattern) -> ir.Node:
        return self.need(self[pattern].producer(), "the pattern is not an operator")

    def number(self, pattern: Pattern) -> float:
        return self.binding.numbers[pattern]

    def take(self, value: ir.Value | None, *kinds: str) -> ir.Node | None:
        """Extend the match by the producer of `value`, if it is of one of these kinds."""
        node = producer(value, *kinds)
        if node is not None:
            self.include(node)
        return node

    def include(self, *nodes: ir.Node) -> None:
        self.nodes.update(dict.fromkeys(nodes))

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise Refusal(reason)

    def need(self, thing: T | None, reason: str) -> T:
        if thing is None:
            raise Refusal(reason)
        return thing

    def fixed(self, dim: Dim | None, what: str) -> int:
        if not isinstance(dim, int):
            raise Refusal(f"the {what} is not a fixed number")
        return dim

    def input(self, index: int = 0) -> ir.Value:
        return self.need(self.root.inputs[index], "an input is missing")

    def fact(self, value: ir.Value | None) -> Fact:
        return self.facts[value]

    def dtype(self, value: ir.Value | None) -> Type:
        return self.need(self.facts[value].dtype, f"the type of {_name(value)} is unknown")

    def shape(self, value: ir.Value | None) -> Shape:
        return self.need(self.facts[value].shape, f"the shape of {_name(value)} is unknown")

    def weight(self, value: ir.Value | None) -> Tensor:
        return self.need(constant(value), f"{_name(value)} is not a constant")

    def site(self, node: ir.Node | None = None) -> Site:
        """Return a view of a node (the root by default) that reads its axes and the like."""
        return self.need(self.facts.site(node or self.root, self.graph), "an operator is unknown")

    def ranges(self) -> Ranges:
        return Ranges(self.facts)

    @property
    def owner(self) -> str | None:
        return self.workspace.placement.owner(self.root)


def _name(value: ir.Value | None) -> str:
    return "an operand" if value is None or value.name == "?" else repr(value.name)
