"""A model under rewriting, with everything that is kept current about it."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from fusions import weights
from fusions.analysis.facts import Facts
from fusions.analysis.operators import QUANTIZERS, RANDOM
from fusions.analysis.schemas import signature_of
from fusions.graph import (
    detach,
    drop_unread_initializers,
    graphs,
    initializer,
    is_used,
    kind,
    subgraphs,
    uses,
    walk,
    with_contents,
)
from fusions.providers.placement import Placement, pin
from fusions.providers.target import Target
from fusions.rewrite.carriers import Carriers
from fusions.rewrite.journal import Journal
from fusions.rewrite.names import Names
from fusions.rewrite.patterns import COMMUTATIVE

Position = tuple[int, ...]
"""Sorts as the nodes run. There is always room for another before any position."""


class Workspace:
    def __init__(self, model: ir.Model, target: Target, journal: Journal) -> None:
        self.model, self.target, self.journal = model, target, journal
        self.memo: dict[Hashable, Any] = {}
        """For what a pass wants to keep from one match to the next."""
        self.is_current = False
        self.round = 0
        """How many drivers have started. It tells a pass when what it has kept is out of date."""

    def refresh(self) -> None:
        """Analyse the model, unless it has only been changed through this workspace."""
        if self.is_current:
            return
        self.is_current = True
        self.facts: Facts = Facts(self.model, getattr(self, "facts", None))
        self.placement = Placement(self.target, self.facts)
        self.names = Names(self.model)
        self.positions: dict[ir.Node, Position] = {}
        self.kinds: set[str] = set()
        """Every operator that the model has, and some that it no longer has."""
        self.computed: dict[Hashable, ir.Node] = {}
        """A node for each `computation` that has been seen."""
        self.twins: dict[ir.Node, ir.Node] = {}
        """For a node that repeats an earlier one, that one."""
        self._holders: dict[ir.Graph, ir.Node] = {}
        self._removed: dict[ir.Graph, list[ir.Node]] = defaultdict(list)
        self._serial = itertools.count()
        self._constants: dict[Hashable, ir.Value] = {}
        self._output_slots: dict[ir.Value, list[int]] = defaultdict(list)
        for index, node in enumerate(walk(self.model.graph)):
            self.positions[node] = (index,)
            self.kinds.add(kind(node))
            self._holders.update(dict.fromkeys(subgraphs(node), node))
        for graph in graphs(self.model.graph):
            for index, value in enumerate(graph.outputs):
                self._output_slots[value].append(index)
            for value in graph.initializers.values():
                if value.const_value is not None and not value.is_graph_input():
                    self._constants.setdefault((graph, weights.identity(value.const_value)), value)
        self.index_carriers()

    def index_carriers(self) -> None:
        self.carriers = Carriers(self.facts, self.is_alive)
        for node in sorted(self.positions, key=self.positions.__getitem__):
            self.carriers.add(node)

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def owner(self, node: ir.Node) -> str | None:
        self.refresh()
        return self.placement.owner(node)

    def is_alive(self, node: ir.Node) -> bool:
        return node in self.positions

    def holder(self, graph: ir.Graph | None) -> ir.Node | None:
        return None if graph is None else self._holders.get(graph)

    def enclosing(self, node: ir.Node, graph: ir.Graph) -> ir.Node:
        """Return `node`, or the node of `graph` in whose subgraphs it lies."""
        while node.graph is not graph and node.graph is not None:
            node = self._holders[node.graph]
        return node

    def precedes(self, value: ir.Value, node: ir.Node) -> bool:
        source = value.producer()
        if source is None:
            return True
        return self.is_alive(source) and self.positions[source] < self.positions[node]

    def computation(self, node: ir.Node, graph: ir.Graph | None) -> Hashable | None:
        """Return a key that nodes share only if one can stand for the other."""
        # The runtime wants a quantizer of its own for each reader, and would copy them again.
        if node.op_type in RANDOM or node.op_type in QUANTIZERS:
            return None
        if signature_of(node, self.model) is None or node.domain or subgraphs(node):
            return None
        settings = frozenset(
            (
                name,
                weights.identity(a.value) if a.type is ir.AttributeType.TENSOR else repr(a.value),
            )
            for name, a in node.attributes.data.items()
        )
        inputs = frozenset(node.inputs) if node.op_type in COMMUTATIVE else node.inputs
        present = tuple(value.name != "" for value in node.outputs)
        return graph, node.op_type, inputs, settings, present, pin(node)

    def note_computation(self, node: ir.Node) -> ir.Node | None:
        """Record what a node computes. Return a later node that turns out to repeat it."""
        self.twins.pop(node, None)
        key = self.computation(node, node.graph)
        other = None if key is None else self.computed.setdefault(key, node)
        if other is None or other is node:
            return None
        if self.precedes(other.outputs[0], node):
            self.twins[node] = other
            return None
        self.computed[key] = node
        return other

    def constant(self, tensor: weights.Tensor, graph: ir.Graph, stem: str) -> ir.Value:
        """Return an initializer that holds `tensor` and can be read in `graph`.

        Weights go to the main graph, where the branches of a merged model share them.
        """
        home = self.model.graph if isinstance(tensor, weights.Streamed) else graph
        key = home, weights.identity(tensor)
        value = self._constants.get(key)
        if value is None or not value.is_initializer():
            tensor.name = self.names.value(stem)
            value = self._constants[key] = initializer(tensor.name, tensor)
            home.register_initializer(value)
        return value

    def insert(self, nodes: Sequence[ir.Node], before: ir.Node) -> None:
        assert before.graph is not None
        before.graph.insert_before(before, nodes)
        *head, last = self.positions[before]
        for node in nodes:
            self.positions[node] = (*head, last - 1, next(self._serial))
            self.kinds.add(kind(node))
            self.model.opset_imports.setdefault(node.domain, 1)

    def replace(self, old: ir.Value, new: ir.Value, *, rename: bool) -> None:
        """Make all that reads `old` read `new`. With `rename`, `new` also takes its identity."""
        for node, index in tuple(uses(old)):
            node.replace_input_with(index, new)
        if old.is_graph_output() and old.graph is not None:
            outputs = old.graph.outputs
            for index in self._output_slots.pop(old):
                outputs[index] = new
                self._output_slots[new].append(index)
        if rename:
            new.name, old.name = old.name, new.name
            if old.type is not None or new.is_graph_output():
                new.type, new.shape = old.type, old.shape
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            new.meta.update(old.meta)

    def remove_if_dead(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """Remove what nothing reads, and what only that read. Return values that lost a reader.

        An operator that we do not know stays: it may do more than compute its outputs.
        """
        pending, lightened = list(nodes), []
        while pending:
            node = pending.pop()
            if not self.is_alive(node) or any(map(is_used, node.outputs)):
                continue
            if signature_of(node, self.model) is None or node.graph is None:
                continue
            self._removed[node.graph].append(node)
            for each in with_contents(node):
                self.positions.pop(each, None)
            read = detach(node)
            lightened += read
            pending += filter(None, (value.producer() for value in read))
        return lightened

    def sweep_up(self) -> None:
        """Take removed nodes and unread initializers out of their graphs."""
        for graph, nodes in self._removed.items():
            graph.remove(nodes)
        self._removed.clear()
        for graph in graphs(self.model.graph):
            drop_unread_initializers(graph)
