"""What a rule is given: the match, what is known about it, and the means to replace it."""

from collections.abc import Callable, Hashable, Mapping

import onnx_ir as ir

from fusions.analysis.dims import Atom, Dim, Shape, Unknowable
from fusions.analysis.fact import Fact, Site
from fusions.analysis.facts import Facts
from fusions.analysis.ranges import Range, Ranges
from fusions.analysis.sizes import Sizes
from fusions.graph import Type, constant, producer, uses
from fusions.providers.exposure import Finding
from fusions.providers.placement import Placement, pin
from fusions.providers.target import Target
from fusions.rewrite.builder import UNNAMED, Builder
from fusions.rewrite.patterns import Binding, Pattern
from fusions.rewrite.refusal import Refusal
from fusions.rewrite.witnesses import Witness
from fusions.rewrite.workspace import Position, Workspace
from fusions.weights import Tensor

Proposal = ir.Value | Mapping[ir.Value, ir.Value]
Replacement = Proposal | None
"""What stands for the root's output, or for each of several values. None if nothing applies."""


class Match(Builder):
    def __init__(self, workspace: Workspace, root: ir.Node, binding: Binding | None = None) -> None:
        super().__init__(workspace, root)
        self.binding = binding = binding or Binding(workspace.facts, {}, {})
        self.nodes = dict.fromkeys((root, *binding.nodes))
        """The nodes that the rewrite makes unnecessary. The guards cover these."""
        self.output = root.outputs[0]
        self.asked_for_facts = False
        self.ranges_used: list[Ranges] = []
        self.excuses: set[str] = set()
        """Kinds of hazard that the matched nodes have, although no kernel of theirs lists them."""
        self.inherits = True
        """Whether a new node may have a hazard that the matched nodes have."""
        self.repaired: list[Finding] = []
        self.moderate: list[ir.Value] = []
        self._hazards: dict[Hashable, list[Finding]] = {}

    def __getitem__(self, pattern: Pattern) -> ir.Value:
        return self.binding.values[pattern]

    def __contains__(self, pattern: Pattern) -> bool:
        """Return whether a pattern took part; one of two alternatives does not."""
        return pattern in self.binding.values or pattern in self.binding.numbers

    def node(self, pattern: Pattern) -> ir.Node:
        """Return the node that an operator's pattern matched."""
        node = self[pattern].producer()
        assert node is not None
        return node

    def number(self, pattern: Pattern) -> float:
        return self.binding.numbers[pattern]

    def input(self, index: int = 0) -> ir.Value:
        """Return an input that the root's operator requires."""
        value = self.root.inputs[index]
        assert value is not None
        return value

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

    def need[T](self, thing: T | None, reason: str) -> T:
        if thing is None:
            raise Refusal(reason)
        return thing

    def fixed(self, dim: Dim | None, what: str) -> int:
        if not isinstance(dim, int):
            raise Refusal(f"the {what} is not a fixed number")
        return dim

    def note(self, text: str) -> None:
        """Add a remark to the report."""
        self._workspace.journal.notes[text] = None

    def check_moderate(self, value: ir.Value) -> None:
        """Have the result stop unless an integer input's elements fit well in int32."""
        self.moderate.append(value)

    # What is proven

    @property
    def facts(self) -> Facts:
        self.asked_for_facts = True
        return self._workspace.facts

    @property
    def sizes(self) -> Sizes:
        return self.facts.sizes(self.graph)

    def fact(self, value: ir.Value | None) -> Fact:
        return self.facts[value]

    def dtype(self, value: ir.Value | None) -> Type:
        if (dtype := self._workspace.facts[value].dtype) is None:
            raise Refusal(f"the type of {_name(value)} is unknown")
        return dtype

    def shape(self, value: ir.Value | None, rank: int | None = None) -> Shape:
        if (shape := self.facts[value].shape) is None:
            raise Refusal(f"the shape of {_name(value)} is unknown")
        if rank not in (None, len(shape)):
            raise Unknowable
        return shape

    def weight(self, value: ir.Value | None) -> Tensor:
        if (tensor := constant(value)) is None:
            raise Refusal(f"{_name(value)} is not a constant")
        return tensor

    def site(self, node: ir.Node | None = None) -> Site:
        """Return a view of a node (the root by default) that reads its axes and the like."""
        site = self.facts.site(node or self.root, self.graph)
        if site is None:
            raise Unknowable
        return site

    def ranges(self, given: Mapping[ir.Value, Range | None] | None = None) -> Ranges:
        self.ranges_used.append(Ranges(self.facts, given))
        return self.ranges_used[-1]

    def witness(self, dim: Dim) -> Witness | None:
        """Find a tensor with an axis of this length, unless the inputs' lengths give it anyway."""
        self.asked_for_facts = True
        witnesses = self._workspace.witnesses
        if found := witnesses.among_inputs(self.graph, dim):
            return self._protected(found[0]), found[1]
        if witnesses.inputs_give(self.graph, dim):
            return None
        return witnesses.find(self.graph, dim, self.is_ready)

    def rest_of_sum(self, atom: Atom) -> Dim | None:
        return self._workspace.witnesses.rest_of_sum(self.graph, atom)

    def _protected(self, value: ir.Value) -> ir.Value:
        """Return the copy through which an earlier run had the device read an input, if any."""
        copies = (reader.outputs[0] for reader, _ in uses(value) if reader.op_type == "Compress")
        same = (each for each in copies if self.facts[each].shape == self.facts[value].shape)
        asked = (each for each in same if any(n.op_type == "Shape" for n, _ in uses(each)))
        return next(filter(self.is_ready, asked), value)

    def looked_up(self, key: Hashable, build: Callable[[], ir.Value]) -> ir.Value:
        """Build what `key` stands for, unless an earlier call has found it in the model."""
        self.asked_for_facts = True
        key, lookups = (self.graph, pin(self.root), key), self._workspace.lookups
        if self.shares and (known := lookups.get(key)) is not None and self.is_ready(known):
            return known
        value = build()
        if (node := value.producer()) is not None and node.graph is not None:
            lookups[key] = value
        return value

    # Where things run

    @property
    def target(self) -> Target:
        return self._workspace.target

    @property
    def placement(self) -> Placement:
        return self._workspace.placement

    @property
    def owner(self) -> str | None:
        return self.placement.owner(self.root)

    @property
    def can_check(self) -> bool:
        """Whether the result may carry run-time checks."""
        return self._workspace.liberties.checks

    @property
    def bytes_held(self) -> int:
        """The bytes of constants that have been computed, and are kept in memory."""
        return self._workspace.journal.held

    def runs_on_device(self, value: ir.Value) -> bool:
        """Return whether every release of the device has a kernel for a value's node."""
        node, support = value.producer(), self.placement.support
        fragile = (each for each in self.target.fragile if not self._workspace.exposure.stops(each))
        return node is not None and not any(
            support.miss(each, node) for each in (*self.target.devices, *fragile)
        )

    def excused(self) -> set[str]:
        """Return the kinds of hazard that the original has here, and a replacement may keep."""
        if not self.inherits:
            return set()
        journal, found, had = self._workspace.journal, set(self.excuses), list[Finding]()
        for node in self.nodes:
            found.update(journal.excused.get(node, ()))
            had += [] if node in journal.unproven else self.hazards(node)
        if self.repaired:  # These count once the node no longer stops the run.
            hidden = self._workspace.exposure.anywhere(self.root)
            had += [each for each in hidden if each.bounds or each.hazard.rare]
        found.update(excuse for each in had for excuse in each.excuses)
        return found - {excuse for each in self.repaired for excuse in each.excuses}

    def position(self, node: ir.Node) -> Position:
        """Return a key that sorts the model's nodes as they run."""
        return self._workspace.positions[node]

    def hazards(self, node: ir.Node) -> list[Finding]:
        """Return what the target cannot accept in a node, new or old."""
        if (key := (node, *node.inputs)) not in self._hazards:
            graph = self.graph if node.graph is None else None
            self._hazards[key] = self._workspace.exposure.of(node, graph)
        return self._hazards[key]


def _name(value: ir.Value | None) -> str:
    return "an operand" if value is None or value.name == UNNAMED else repr(value.name)
