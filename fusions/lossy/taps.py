"""Make the inner values of a model into outputs, those in the branches of an If too."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.graph import Type, operands, subgraphs, walk
from fusions.rewrite.names import Names


class Taps:
    """It changes the model. A branch that a run does not take gives empty tensors."""

    def __init__(self, model: ir.Model) -> None:
        self._main, self._names = model.graph, Names(model)
        holders = (node for node in walk(model.graph) if node.op_type == "If")
        self._holders = {branch: node for node in holders for branch in subgraphs(node)}

    def reaches(self, graph: ir.Graph | None) -> bool:
        """The body of a loop is out of reach."""
        return graph is self._main or (
            graph in self._holders and self.reaches(self._holders[graph].graph)
        )

    def first_input(self, node: ir.Node) -> str:
        """Return the name of the output that holds it, in fp32."""
        return self._output(self._after(node, "Cast", operands(node)[0], to=int(Type.FLOAT)))

    def peak(self, value: ir.Value, node: ir.Node) -> str:
        """Return the name of the output that holds the largest magnitude in a node's result."""
        return self._output(self._after(self._after(node, "Abs", value), "ReduceMax", keepdims=0))

    def _after(self, node: ir.Node, op_type: str, *inputs: ir.Value, **given: Any) -> ir.Node:
        """Without inputs, the new node reads `node`."""
        new = ir.node(op_type, inputs or node.outputs, given, outputs=[self._value()])
        node.append(new)
        return new

    def _value(self) -> ir.Value:
        return ir.Value(name=self._names.value("tap"), type=ir.TensorType(Type.FLOAT))

    def _output(self, node: ir.Node) -> str:
        graph, value = node.graph, node.outputs[-1]
        assert graph is not None
        graph.outputs.append(value)
        if (holder := self._holders.get(graph)) is None:
            return value.name or ""
        for other in (branch for branch in subgraphs(holder) if branch is not graph):
            nothing = {"value": ir.tensor(np.zeros(0, np.float32))}
            other.append(filler := ir.node("Constant", [], nothing, outputs=[self._value()]))
            other.outputs.extend(filler.outputs)
        holder.resize_outputs(len(holder.outputs) + 1)
        holder.outputs[-1].name, holder.outputs[-1].type = self._names.value("tap"), value.type
        return self._output(holder)
