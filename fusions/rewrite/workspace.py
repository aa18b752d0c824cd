"""A model under rewriting, with everything that is kept current about it.

Only the engine sees it. A pass gets a `Match` or an `Editor`.
"""

import dataclasses
import functools
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from fusions import weights
from fusions.analysis import ordinary
from fusions.analysis.assumptions import Assumptions, never_empty
from fusions.analysis.facts import Facts
from fusions.analysis.meetings import of_axes_that_meet
from fusions.analysis.schemas import signature_of
from fusions.analysis.sizes import LONGEST
from fusions.graph import (
    detach,
    drop_unread_initializers,
    has_annotations,
    is_check,
    is_used,
    kind,
    subgraphs,
    uses,
    walk,
    with_contents,
)
from fusions.providers.exposure import Exposure
from fusions.providers.placement import Placement
from fusions.providers.target import Target
from fusions.rewrite.journal import Journal
from fusions.rewrite.names import Names
from fusions.rewrite.witnesses import Witnesses

Position = tuple[int, ...]
"""Sorts as the nodes run. There is always room for another before any position."""


@dataclasses.dataclass(frozen=True)
class Liberties:
    """What the rewrites of one run may do."""

    checks: bool = False
    """Whether the result may carry checks, and so rest on what cannot be proven."""
    dim_names: bool = True
    growth: bool = True
    """Whether constants may grow for no stated gain."""
    uncopied: frozenset[str] | None = frozenset()
    """The weights that must not get a changed copy beside them. None for all."""


class Workspace:
    def __init__(
        self, model: ir.Model, target: Target, journal: Journal, liberties: Liberties
    ) -> None:
        self.model, self.target, self.journal, self.liberties = model, target, journal, liberties
        self.is_current = False
        self._facts: Facts | None = None

    def refresh(self) -> None:
        """Analyse the model, unless it has only been changed through this workspace."""
        if self.is_current:
            return
        self.is_current = True
        self.facts = self._facts = self._analysed()
        self.placement = Placement(self.target, self.facts)
        self.exposure = Exposure(self.placement)
        self.names = Names(self.model)
        self.positions: dict[ir.Node, Position] = {}
        self.kinds = Counter[str]()
        self.lookups: dict[Hashable, ir.Value] = {}
        """Values of the model by what they hold, so that nothing has to be built to find them."""
        self._holders: dict[ir.Graph, ir.Node] = {}
        self._removed: dict[ir.Graph, list[ir.Node]] = defaultdict(list)
        self._serial = itertools.count()
        self._output_slots: dict[ir.Value, list[int]] = defaultdict(list)
        vars(self).pop("witnesses", None)
        for index, node in enumerate(walk(self.model.graph)):
            self.positions[node] = (index,)
            self.kinds[kind(node)] += 1
            for inner in subgraphs(node):
                self._holders[inner] = node
        for graph in self.graphs():
            for index, value in enumerate(graph.outputs):
                self._output_slots[value].append(index)
            for value in graph.initializers.values():
                if value.const_value is not None and not value.is_graph_input():
                    self.lookups.setdefault((graph, weights.identity(value.const_value)), value)

    def _analysed(self) -> Facts:
        if self._facts is not None:
            return Facts(self.model, self._facts.assumptions, self._facts)
        main = self.target.main
        longest = (main and main.limits.longest_axis) or LONGEST
        if not self.liberties.checks:
            return Facts(self.model)
        assumed = Assumptions.by_name(self.model) if self.liberties.dim_names else Assumptions()
        assumed = dataclasses.replace(
            assumed.with_mask_over_cache(self.model),
            longest_axis=longest,
            narrowable=never_empty(self.model),
        )
        facts = Facts(self.model, assumed)
        if (needed := of_axes_that_meet(facts)).leaders() != assumed.leaders():
            facts = Facts(self.model, needed)
        facts.assumptions = dataclasses.replace(needed, image_side=ordinary.image_side(facts))
        return facts

    @functools.cached_property
    def witnesses(self) -> Witnesses:
        found = Witnesses(self.facts, self.is_alive)
        for node in self.nodes():
            found.add(node)
        return found

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def graphs(self) -> list[ir.Graph]:
        inner = (graph for graph, node in self._holders.items() if self.is_alive(node))
        return [self.model.graph, *inner]

    def nodes(self) -> list[ir.Node]:
        return sorted(self.positions, key=self.positions.__getitem__)

    def is_alive(self, node: ir.Node) -> bool:
        return node in self.positions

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

    def readers(self, value: ir.Value) -> list[ir.Node]:
        found = [reader for reader, _ in uses(value) if reader in self.positions]
        if value.is_graph_output() and value.graph in self._holders:
            found.append(self._holders[value.graph])
        return found

    def move(self, nodes: Sequence[ir.Node], before: ir.Node) -> None:
        assert before.graph is not None
        before.graph.insert_before(before, nodes)
        *head, last = self.positions[before]
        for node in nodes:
            self.positions[node] = (*head, last - 1, next(self._serial))

    def insert(self, nodes: Sequence[ir.Node], before: ir.Node) -> None:
        self.move(nodes, before)
        for node in nodes:
            self.kinds[kind(node)] += 1
            self.model.opset_imports.setdefault(node.domain, 1)
            self._witness(node)

    def append(self, node: ir.Node, graph: ir.Graph) -> None:
        self.positions[node] = (*self.positions[graph[-1]], next(self._serial))
        self.kinds[kind(node)] += 1
        graph.append(node)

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
            if has_annotations(old):
                new.metadata_props.update(old.metadata_props)
                new.meta.update(old.meta)

    def infer_again(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Bring the facts of these nodes, and of all that follow from them, up to date.

        Return the nodes that have learned something about an operand.
        """
        seen = dict.fromkeys(node for node in nodes if self.is_alive(node))
        pending = sorted((self.positions[node], node) for node in seen)
        while pending:
            node = heapq.heappop(pending)[1]
            for value, fact in zip(node.outputs, self.facts.infer(node)):
                if self.facts.refine(value, fact):
                    self.placement.forget(node)
                    self._witness(node)
                    for reader in (each for each in self.readers(value) if each not in seen):
                        seen[reader] = None
                        heapq.heappush(pending, (self.positions[reader], reader))
        return list(seen)

    def remove_if_dead(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """Remove what nothing reads, and what only that read. Return values that lost a reader."""
        pending, lightened = list(nodes), []
        while pending:
            node = pending.pop()
            if self.is_alive(node) and self.is_dead(node):
                read = self.remove(node)
                lightened += read
                pending += filter(None, (value.producer() for value in read))
        return lightened

    def is_dead(self, node: ir.Node) -> bool:
        """A check stays, and so does an unknown operator: it may do more than compute."""
        if any(map(is_used, node.outputs)) or is_check(node):
            return False
        return signature_of(node, self.model) is not None

    def remove(self, node: ir.Node) -> list[ir.Value]:
        assert node.graph is not None
        self._removed[node.graph].append(node)
        for each in with_contents(node):
            if self.positions.pop(each, None) is not None:
                self.kinds[kind(each)] -= 1
            self.placement.forget(each)
            self.facts.forget(each.outputs)
        return detach(node)

    def sweep_up(self) -> None:
        """Take removed nodes and unread initializers out of their graphs."""
        for graph, nodes in self._removed.items():
            graph.remove(nodes)
        self._removed.clear()
        for graph in self.graphs():
            drop_unread_initializers(graph)

    def _witness(self, node: ir.Node) -> None:
        if "witnesses" in vars(self):
            self.witnesses.add(node)
