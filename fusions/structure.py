"""The structural checks that guard every model read and every model written."""

import onnx_ir as ir

from fusions.analysis.schemas import signature_of
from fusions.errors import ModelError
from fusions.graph import bodies, label, subgraphs, walk


def put_in_order(model: ir.Model) -> None:
    """Sort the nodes if they need it. Raise on a cycle or a value that nothing defines."""
    for graph in bodies(model):
        if _first_fault(graph, set()) is None:
            continue
        try:
            graph.sort()
        except ValueError:
            raise ModelError(f"its graph has a cycle: {_first_fault(graph, set())}") from None
        if fault := _first_fault(graph, set()):
            raise ModelError(fault)


def check_arguments(model: ir.Model) -> None:
    """Raise if a node is malformed, or lacks something that its standard operator requires."""
    if any(isinstance(name, bytes) for body in bodies(model) for name in body.opset_imports):
        raise ModelError("an opset has a name that is not UTF-8")
    for node in (node for body in bodies(model) for node in walk(body)):
        texts = (node.name, node.op_type, node.domain, *(value.name for value in node.outputs))
        if any(isinstance(text, bytes) for text in texts):  # Protobuf's sign of a bad string.
            raise ModelError("a node has a name that is not UTF-8")
    for node in walk(model.graph):
        found = signature_of(node, model)
        if found is not None and (fault := found.fault_of(node)):
            raise ModelError(f"node {label(node)!r} ({node.op_type}) {fault}")


def _first_fault(graph: ir.Graph, visible: set[ir.Value]) -> str | None:
    local = [*graph.inputs, *(v for v in graph.initializers.values() if not v.is_graph_input())]
    visible.update(local)
    names = {value.name for value in local}
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in visible:
                state = "is undefined" if value.producer() is None else "is computed after it"
                return f"node {label(node)!r} reads {value.name!r}, which {state}"
        for inner in subgraphs(node):
            if fault := _first_fault(inner, visible):
                return fault
        for value in node.outputs:
            if value.name and value.name in names:
                return f"value {value.name!r} is defined twice"
            names.add(value.name)
        visible.update(node.outputs)
        local.extend(node.outputs)
    for value in graph.outputs:
        if value not in visible:
            return f"output {value.name!r} is undefined"
    visible.difference_update(local)
    return None
