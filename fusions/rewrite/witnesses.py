"""Which tensor to ask for the length that a symbolic dimension stands for."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice, product

import onnx_ir as ir

from fusions import conventions
from fusions.analysis import dims
from fusions.analysis.assumptions import mask_over_cache
from fusions.analysis.dims import Atom, Dim
from fusions.analysis.facts import Facts
from fusions.graph import FLOATS, graphs

Witness = tuple[ir.Value, int]
"""A tensor, and the axis of it that has some length."""

# Inputs cost nothing to keep, and a device gives the shape of a float without a copy.
_INPUT, _FLOAT, _OTHER = range(3)


class Witnesses:
    """Lists, for each graph, the tensors that it reads or writes by their dimensions.

    A branch is never given a tensor that it did not read: callers feed dummies to those.
    """

    def __init__(self, facts: Facts, is_alive: Callable[[ir.Node], bool]) -> None:
        self._facts, self._is_alive = facts, is_alive
        self._found: dict[tuple[ir.Graph | None, Dim, int], deque[Witness]] = defaultdict(deque)
        self._shunned: list[ir.Value] = []
        if (axes := mask_over_cache(facts.model)) is not None:
            self._shunned = conventions.pasts(facts.model)
            counted = [v for v in facts.model.graph.inputs if v.name in dict(axes)]
            for graph, value in product(graphs(facts.model.graph), counted):
                self._add(graph, value)

    def add(self, node: ir.Node) -> None:
        graph = node.graph
        for value in node.inputs:
            if value is not None and (
                (source := value.producer()) is None or source.graph is not graph
            ):
                self._add(graph, value)
        for value in node.outputs:
            self._add(graph, value)

    def among_inputs(self, graph: ir.Graph | None, dim: Dim) -> Witness | None:
        found = self._found.get((graph, dim, _INPUT))
        return found[0] if found else None

    def inputs_give(self, graph: ir.Graph | None, dim: Dim) -> bool:
        return all(
            self.inputs_give(graph, atom.args[0])
            if atom.op == "floordiv" and min(dims.terms(dim).values()) > 0
            else self.among_inputs(graph, dims.of(atom)) or self.rest_of_sum(graph, atom)
            for atom in dims.atoms(dim)
        )

    def rest_of_sum(self, graph: ir.Graph | None, atom: Atom) -> Dim | None:
        """Return what to add to the length of a cache that is not asked, to get an input's."""
        lengths = (
            (n for fact in self._facts.inputs for n in fact.shape or ()) if self._shunned else ()
        )
        rests = (n - dims.of(atom) for n in lengths if self.among_inputs(graph, n))
        return next((n for n in rests if isinstance(n, int) or self.among_inputs(graph, n)), None)

    def find(
        self, graph: ir.Graph, dim: Dim, is_ready: Callable[[ir.Value], bool]
    ) -> Witness | None:
        for preference in (_FLOAT, _OTHER):
            found = self._found.get((graph, dim, preference), deque())
            while found and not self._still_has(*found[0], dim):
                found.popleft()
            for value, axis in islice(found, 16):
                if is_ready(value) and self._still_has(value, axis, dim):
                    return value, axis
        return None

    def _still_has(self, value: ir.Value, axis: int, dim: Dim) -> bool:
        node = value.producer()
        alive = node is None or self._is_alive(node)
        return alive and (self._facts[value].shape or ())[axis : axis + 1] == (dim,)

    def _add(self, graph: ir.Graph | None, value: ir.Value) -> None:
        if value in self._shunned:
            return
        fact = self._facts[value]
        kind = _INPUT if value.producer() is None else _FLOAT if fact.dtype in FLOATS else _OTHER
        for axis, dim in enumerate(fact.shape or ()):
            if isinstance(dim, int) or not value.name or self.among_inputs(graph, dim):
                continue
            if kind == _INPUT or not self.inputs_give(graph, dim):
                self._found[graph, dim, kind].append((value, axis))
