import onnx_ir as ir

from fusions.analysis.facts import taken_branch
from fusions.graph import detach
from fusions.rewrite import Editor, planner
from fusions.rewrite.names import Names


@planner()
def constant_if_inlining(editor: Editor) -> None:
    """Replaces an If that always takes the same branch by that branch."""
    decided = [
        (node, branch)
        for node in editor.nodes("If")
        if (branch := taken_branch(node, editor.facts)) is not None
        and len(branch.outputs) == len(node.outputs)
        and not branch.inputs
        and editor.may_touch(node)
    ]

    def inline_all(model: ir.Model) -> bool:
        names = Names(model)
        for node, branch in decided:  # The inner ones come first.
            inline_branch(node, branch, names)
        return True

    if decided:
        editor.restructure(inline_all)


def inline_branch(node: ir.Node, branch: ir.Graph, names: Names) -> None:
    graph = node.graph
    assert graph is not None
    results, body = list(branch.outputs), list(branch)
    constants = list(branch.initializers.values())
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
