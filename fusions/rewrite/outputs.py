"""Change what a model returns."""

from collections.abc import Callable

import onnx_ir as ir

from fusions.graph import producer, subgraphs, uses
from fusions.rewrite.names import Names

Wrapper = Callable[[ir.Graph, ir.Value], ir.Node]


def wrap_output(graph: ir.Graph, value: ir.Value, names: Names, wrapper: Wrapper) -> ir.Value:
    """Put a node behind an output, in each branch that computes it. Return the new output."""
    choice = producer(value, "If")
    if choice is not None and choice.graph is graph and not uses(value):
        for branch in subgraphs(choice):
            inner = wrap_output(branch, branch.outputs[value.index() or 0], names, wrapper)
            value.type, value.shape = inner.type, value.shape if inner.shape else None
        return value
    graph.append(node := wrapper(graph, value))
    node.name = names.node(f"{value.name}/{node.op_type}")
    (new,) = node.outputs
    new.name = names.value(f"{node.name}_output")
    graph.outputs[graph.outputs.index(value)] = new
    if value.graph is graph and value.producer() is not None:
        new.name, value.name = value.name, new.name
    return new
