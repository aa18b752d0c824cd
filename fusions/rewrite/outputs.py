"""Change what a model returns."""

from collections.abc import Callable

import onnx_ir as ir

from fusions.graph import producer, subgraphs, uses
from fusions.rewrite.names import Names


def wrap_output(
    graph: ir.Graph,
    value: ir.Value,
    names: Names,
    declared: Callable[[ir.Value], ir.Value],
    wrapper: Callable[[ir.Graph, ir.Value, ir.Value], ir.Node],
) -> None:
    """Put a node behind an output, in each branch that computes it.

    `declared` makes a value that is declared as the node's result is to be. `wrapper` makes the
    node, given its graph, its operand and that result.
    """
    choice, new = producer(value, "If"), declared(value)
    if choice is not None and choice.graph is graph and not uses(value):
        for branch in subgraphs(choice):
            wrap_output(branch, branch.outputs[value.index() or 0], names, declared, wrapper)
        value.type, value.shape = new.type, new.shape
        return
    graph.append(node := wrapper(graph, value, new))
    node.name = names.node(f"{value.name}/{node.op_type}")
    new.name = names.value(f"{node.name}_output")
    graph.outputs[graph.outputs.index(value)] = new
    if value.graph is graph and value.producer() is not None:
        new.name, value.name = value.name, new.name
