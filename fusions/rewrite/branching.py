"""Give a model a second form of itself, for the inputs that meet a condition."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from fusions.graph import FLOATS, FORMS, OWN_BRANCHES, constant, initializer, operands, uses
from fusions.rewrite import checks
from fusions.rewrite.edit import install
from fusions.rewrite.match import Match
from fusions.rewrite.stops import builder, finish
from fusions.rewrite.workspace import Workspace

Condition = Callable[[Match], ir.Value]
StandIns = Callable[[Match], Mapping[ir.Value, ir.Value]]
"""Builds, for some values of the model, what they are equal to where the condition holds."""

_SMALL = 16
_STOPS = "on JSEP the form for one token is wrong; --ep js makes a result that runs there"


def branch(workspace: Workspace, condition: Condition, stand_ins: StandIns) -> None:
    """Move the model into an If, beside a copy that reads the stand-ins.

    The weights, and what is computed from them alone, stay outside, where both find them.
    """
    main = workspace.model.graph
    body = _dependent_on_inputs(main)
    m = builder(workspace, main[0])
    m.shares = False
    finish(workspace, m, is_met := condition(m))
    if workspace.target.fragile:
        floats = (each for each in main.inputs if m.dtype(each) in FLOATS and uses(each))
        checks.stop_jsep(workspace, next(floats), _STOPS)
    m = Match(workspace, body[0])
    m.shares = False
    twins = dict(stand_ins(m))
    m.keep_only(list(twins.values()))
    opening = install(workspace, m, m.root)
    copies = {n: _copy(workspace, n, twins) for n in body if twins.keys().isdisjoint(n.outputs)}
    workspace.journal.copy(copies)

    results = list(main.outputs)
    main.outputs.clear()
    main.remove([*opening, *body])
    special = ir.Graph(
        [], [twins[each] for each in results], nodes=[*opening, *copies.values()], name=FORMS[0]
    )
    general = ir.Graph([], results, nodes=body, name=FORMS[1])
    outputs = [_handed_over(workspace, each) for each in results]
    branches = {"then_branch": special, "else_branch": general}
    main.append(ir.node("If", [is_met], branches, outputs=outputs, name=OWN_BRANCHES))
    main.outputs.extend(outputs)
    for graph in (special, general):
        _take_small_constants(workspace, graph)


def is_small(value: ir.Value) -> bool:
    tensor = constant(value)
    return tensor is not None and tensor.size <= _SMALL


def _take_small_constants(workspace: Workspace, graph: ir.Graph) -> None:
    """Only a graph's own constant is given to both the CPU and the device."""
    own: dict[ir.Value, ir.Value] = {}
    for node in graph:
        for index, value in enumerate(node.inputs):
            if value is not None and is_small(value) and (tensor := constant(value)):
                if value not in own:
                    own[value] = initializer(workspace.names.value(value.name or ""), tensor)
                    graph.register_initializer(own[value])
                node.replace_input_with(index, own[value])


def _dependent_on_inputs(graph: ir.Graph) -> list[ir.Node]:
    varying, found = set(graph.inputs), []
    for node in graph:
        if not varying.isdisjoint(operands(node)):
            varying.update(node.outputs)
            found.append(node)
    return found


def _copy(workspace: Workspace, node: ir.Node, twins: dict[ir.Value, ir.Value]) -> ir.Node:
    names = workspace.names
    outputs = [ir.Value(name=v.name and names.value(v.name), type=v.type) for v in node.outputs]
    twins.update(zip(node.outputs, outputs))
    return ir.Node(
        node.domain,
        node.op_type,
        [value and twins.get(value, value) for value in node.inputs],
        node.attributes.values(),
        outputs=outputs,
        name=names.node(node.name or node.op_type),
        metadata_props=dict(node.metadata_props),
    )


def _handed_over(workspace: Workspace, result: ir.Value) -> ir.Value:
    """Return a new value that takes an output's name and declaration."""
    output = ir.Value(
        name=result.name, type=result.type, shape=result.shape, doc_string=result.doc_string
    )
    output.metadata_props.update(result.metadata_props)
    result.name, result.shape = workspace.names.value(result.name or ""), None
    return output
