import onnx_ir as ir

from fusions.graph import attribute, detach, graphs, kind, subgraphs
from fusions.rewrite import Pass, Stage, Workspace, transform
from fusions.rewrite.names import Names


@transform(stage=Stage.SIMPLIFY)
def constant_if_inlining(workspace: Workspace, this: Pass) -> bool:
    """Replace an If whose condition is known by the branch that it takes."""
    workspace.refresh()
    changed = False
    for graph in list(graphs(workspace.model.graph))[::-1] if "If" in workspace.kinds else ():
        for node in [node for node in graph if kind(node) == "If" and len(subgraphs(node)) == 2]:
            condition = workspace.facts[node.inputs[0]].items
            if condition in ((0,), (1,)) and this.may_touch(workspace, node):
                branch = attribute(node, "then_branch" if condition == (1,) else "else_branch")
                if len(branch.outputs) == len(node.outputs) and not branch.inputs:
                    _inline(graph, node, branch, workspace.names)
                    changed = True
    return changed


def _inline(graph: ir.Graph, node: ir.Node, branch: ir.Graph, names: Names) -> None:
    results, body, constants = (
        list(branch.outputs),
        list(branch),
        list(branch.initializers.values()),
    )
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(body)
    for value in (*constants, *(value for each in body for value in each.outputs)):
        if value.name and not names.is_unique(value):
            value.name = names.value(value.name)
    for each in body:
        each.name = each.name and names.node(f"{node.name or 'If'}/{each.name}")
    for value in constants:
        graph.register_initializer(value)
    for old, new in zip(node.outputs, results):
        copy = ir.Value(name=old.name, type=old.type, shape=old.shape, doc_string=old.doc_string)
        body.append(ir.Node("", "Identity", [new], outputs=[copy], name=""))
        old.replace_all_uses_with(copy, replace_graph_outputs=True)
    graph.insert_before(node, body)
    detach(node)
    graph.remove(node)
