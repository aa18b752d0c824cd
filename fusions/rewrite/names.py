"""Fresh names for the nodes and values of a model."""

from collections import Counter

import onnx_ir as ir

from fusions.graph import graphs


class Names:
    def __init__(self, model: ir.Model) -> None:
        self._values: Counter[str | None] = Counter()
        self._nodes: set[str | None] = set()
        self._next: Counter[str] = Counter()
        for graph in graphs(model.graph):
            self._values.update({value.name for value in graph.inputs} | set(graph.initializers))
            self._values.update(value.name for node in graph for value in node.outputs)
            self._nodes.update(node.name for node in graph)

    def value(self, stem: str) -> str:
        name = self._unused(stem, self._values)
        self._values[name] = 1
        return name

    def node(self, stem: str) -> str:
        name = self._unused(stem, self._nodes)
        self._nodes.add(name)
        return name

    def is_unique(self, value: ir.Value) -> bool:
        """Return whether no other graph of the model uses this value's name."""
        return self._values[value.name] <= 1

    def _unused(self, stem: str, taken: Counter[str | None] | set[str | None]) -> str:
        name = stem
        while name in taken:
            self._next[stem] += 1
            name = f"{stem}_{self._next[stem]}"
        return name
