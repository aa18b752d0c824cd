"""Which tensor to ask for the length that a symbolic dimension stands for."""

from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice

import onnx_ir as ir

from fusions.analysis.dims import Dim, Shape
from fusions.analysis.facts import Facts
from fusions.graph import FLOATS

Axis = tuple[ir.Value, int]


class Carriers:
    """Lists, for each graph, the tensors that it reads or writes by their dimensions.

    A branch is never given a tensor that it did not read: callers feed dummies to those.
    """

    def __init__(self, facts: Facts, is_alive: Callable[[ir.Node], bool]) -> None:
        self._facts, self._is_alive = facts, is_alive
        self._axes: dict[tuple[ir.Graph | None, Dim, int], deque[Axis]] = defaultdict(deque)
        self._seen: set[tuple[ir.Graph | None, ir.Value, Shape | None]] = set()

    def add(self, node: ir.Node) -> None:
        for value in (*node.inputs, *node.outputs):
            fact = self._facts[value]
            if value is None or (node.graph, value, fact.shape) in self._seen:
                continue
            self._seen.add((node.graph, value, fact.shape))
            # Inputs cost nothing to keep, and a device gives the shape of a float without a copy.
            preference = 0 if value.producer() is None else 1 if fact.dtype in FLOATS else 2
            for axis, dim in enumerate(fact.shape or ()):
                if not isinstance(dim, int) and value.name:
                    self._axes[node.graph, dim, preference].append((value, axis))

    def of_input(self, graph: ir.Graph, dim: Dim) -> Axis | None:
        return next(iter(self._axes.get((graph, dim, 0), ())), None)

    def find(self, graph: ir.Graph, dim: Dim, is_ready: Callable[[ir.Value], bool]) -> Axis | None:
        for preference in range(3):
            axes = self._axes.get((graph, dim, preference), deque())
            while axes and (node := axes[0][0].producer()) and not self._is_alive(node):
                axes.popleft()
            for value, axis in islice(axes, 16):
                if is_ready(value):
                    return value, axis
        return None
