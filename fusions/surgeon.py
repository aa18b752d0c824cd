"""onnx-graphsurgeon as an interface: its graphs as models, and functions over them as passes.

A round trip through its own importer drops metadata and overridable inputs, and copies weights
into subgraphs. So a pass gets a graph built straight from ours, which remembers its origins.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
from onnx_graphsurgeon.ir.tensor import LazyValues

from fusions import weights
from fusions.files import gaps, reader
from fusions.graph import constant, walk
from fusions.providers.names import short
from fusions.providers.placement import pin, set_pin
from fusions.rewrite import Editor, Pass, Stage
from fusions.rewrite.names import Names
from fusions.rewrite.passes import describe


def graphsurgeon_pass(
    function: Callable[[Any], object],
    *,
    level: int = 2,
    providers: Collection[str] | None = None,
    stage: Stage = Stage.LAST,
) -> Pass:
    """Make a pass of a function that edits a `gs.Graph` in place. It runs once.

    Each node has an `owner`. If the function changes a node that `providers` does not admit,
    all its edits are dropped and the report says why.
    """

    def run(editor: Editor) -> None:
        bridge = _Bridge(editor)
        graph = bridge.export(editor.facts.model.graph)
        before = {bridge.origins[id(node)]: _outline(node) for node in _nodes(graph)}
        function(graph)
        after = {bridge.origins.get(id(node)): _outline(node) for node in _nodes(graph)}
        for node in (node for node in before if before[node] != after.get(node)):
            if not editor.may_touch(node):
                owner = short(editor.placement.owner(node))
                return editor.refuse(node, f"{owner} is not in the pass's allowlist")

        def restore(model: ir.Model) -> bool:
            model.graph = bridge.restore(graph)
            return True

        return editor.restructure(restore, successors=bridge.successors)

    return Pass(*describe(function), level, providers, stage, plan=run, repeats=False)


def model_of(graph: Any) -> ir.Model:
    versions = {node.domain or "": 1 for node in _nodes(graph)}
    versions |= {each.domain: each.version for each in graph.import_domains or ()} | {
        "": graph.opset
    }
    proto = gs.export_onnx(
        graph, opset_imports=[onnx.helper.make_opsetid(*e) for e in versions.items()]
    )
    proto.ir_version = graph.ir_version or 10  # The newest that onnx knows is ahead of the runtime.
    model = reader.adopt(proto)
    kept = {_first_output(node): getattr(node, "metadata_props", {}) for node in _nodes(graph)}
    for node in walk(model.graph):
        node.metadata_props.update(kept.get(_first_output(node), {}))
    return model


def graph_of(model: ir.Model) -> Any:
    """Convert a model. Each node's metadata, and so its owner, is in its `metadata_props`."""
    graph = gs.import_onnx(gaps.to_proto(model))
    kept = {_first_output(node): dict(node.metadata_props) for node in walk(model.graph)}
    for node in _nodes(graph):
        node.metadata_props = kept.get(_first_output(node), {})
    return graph


def _first_output(node: Any) -> str:
    return str(next((value.name for value in node.outputs if value.name), ""))


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs():
            yield from _nodes(inner)


def _outline(node: Any) -> object:
    """What a node computes, leaving out which values it reads: a neighbour's edit changes that."""
    settings = {name: id(given) for name, given in node.attrs.items()}
    return node.op, node.domain, settings, len(node.inputs), len(node.outputs)


class _OnDemand(LazyValues):  # type: ignore[misc]
    def __init__(self, tensor: weights.Tensor) -> None:
        self.tensor, self.nbytes = tensor, tensor.nbytes
        self.shape, self.dtype = weights.dims(tensor), tensor.dtype.numpy()

    def load(self) -> Any:
        return np.array(self.tensor.numpy())


class _Bridge:
    def __init__(self, editor: Editor) -> None:
        self._facts, self._placement, self._opset = editor.facts, editor.placement, editor.opset
        self._names = Names(editor.facts.model)
        self.successors: dict[ir.Node | ir.Value, Any] = {}
        """What stands for each old node and value once the graph is restored."""
        self.origins: dict[int, Any] = {}
        """What each graphsurgeon object was made from, by its `id`."""
        self._made: dict[Any, Any] = {}
        self._restored: dict[int, Any] = {}

    def export(self, graph: ir.Graph) -> Any:
        nodes = [self._export_node(node) for node in graph]
        inputs, outputs = (map(self._export_value, each) for each in (graph.inputs, graph.outputs))
        made = gs.Graph(nodes, list(inputs), list(outputs), graph.name, opset=self._opset)
        return self._remember(graph, made)

    def _remember(self, origin: Any, made: Any) -> Any:
        self.origins[id(made)], self._made[origin] = origin, made
        return made

    def _export_node(self, node: ir.Node) -> Any:
        settings: dict[str, Any] = {}
        for name, each in node.attributes.items():
            if each.type is ir.AttributeType.GRAPH:
                settings[name] = self.export(each.value)
            elif each.type is ir.AttributeType.TENSOR:
                settings[name] = gs.Constant(name, _OnDemand(each.value))
            else:
                settings[name] = list(each.value) if isinstance(each.value, tuple) else each.value
        inputs, outputs = (list(map(self._export_value, v)) for v in (node.inputs, node.outputs))
        made = gs.Node(node.op_type, node.name, settings, inputs, outputs, node.domain or None)
        made.owner = self._placement.owner(node)
        return self._remember(node, made)

    def _export_value(self, value: ir.Value | None) -> Any:
        if value is None or not value.name:
            return gs.Variable.empty()
        if value in self._made:
            return self._made[value]
        if (tensor := constant(value)) is not None:
            return self._remember(value, gs.Constant(value.name, _OnDemand(tensor)))
        fact = self._facts[value]
        shape = fact.shape and [dim if isinstance(dim, int) else repr(dim) for dim in fact.shape]
        return self._remember(
            value, gs.Variable(value.name, fact.dtype and fact.dtype.numpy(), shape)
        )

    def restore(self, made: Any, main: ir.Graph | None = None) -> ir.Graph:
        old = self.origins.get(id(made), ir.Graph((), (), nodes=()))
        graph = self._restored[id(made)] = ir.Graph((), (), nodes=(), name=made.name)
        graph.doc_string = old.doc_string
        graph.metadata_props.update(old.metadata_props)
        graph.opset_imports.update(old.opset_imports)
        main = graph if main is None else main
        graph.inputs.extend(self._restore_value(each, main) for each in made.inputs)
        for value in graph.inputs:
            if value.const_value is not None:
                graph.register_initializer(value)
        graph.extend([self._restore_node(node, main) for node in made.nodes])
        graph.outputs.extend(self._restore_value(each, main) for each in made.outputs)
        return graph

    def _restore_node(self, made: Any, main: ir.Graph) -> ir.Node:
        old = self.origins.get(id(made))
        settings = []
        for name, given in made.attrs.items():
            if isinstance(given, gs.Graph):
                given = self.restore(given, main)
            elif isinstance(given, gs.Constant):
                given = _content(given)
            same = old and name in old.attributes and given == [] and old.attributes[name]
            settings.append(same or ir.convenience.convert_attribute(name, given))
        inputs = [self._restore_value(each, main) if each.name else None for each in made.inputs]
        outputs = [self._restore_value(each, main) for each in made.outputs]
        node = ir.Node(
            made.domain or "", made.op, inputs, settings, outputs=outputs, name=made.name
        )
        if old is not None:
            self.successors[old] = node
            node.doc_string, node.overload = old.doc_string, old.overload
            node.metadata_props.update(old.metadata_props)
            return node
        main.opset_imports.setdefault(node.domain, 1)
        replaced = (self.origins.get(id(each)) for each in made.outputs)
        for source in filter(None, (value and value.producer() for value in replaced)):
            if (owner := pin(source)) is not None:
                set_pin(node, owner)
        return node

    def _restore_value(self, made: Any, main: ir.Graph) -> ir.Value:
        if made.name and id(made) in self._restored:
            found: ir.Value = self._restored[id(made)]
            return found
        old = self.origins.get(id(made))
        value = self._restored[id(made)] = ir.Value(name=made.name)
        if old is not None:
            self.successors[old] = value
            value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
            value.const_value = old.const_value if old.is_graph_input() else None
            value.metadata_props.update(old.metadata_props)
            value.meta.update(old.meta)
        elif isinstance(made, gs.Variable) and made.dtype is not None:
            value.dtype = ir.DataType.from_numpy(np.dtype(made.dtype))
        if isinstance(made, gs.Constant):
            value.const_value, value.type, value.shape = _content(made), None, None
            home = self._restored.get(id(self._made.get(old and old.graph)), main)
            if old is None:
                value.name = self._names.value(made.name)
            home.register_initializer(value)
        return value


def _content(made: Any) -> weights.Tensor:
    """Return a constant's tensor: the one that it came from, unless its values were looked at."""
    held = made._values
    tensor: weights.Tensor = held.tensor if isinstance(held, _OnDemand) else ir.tensor(made.values)
    return tensor
