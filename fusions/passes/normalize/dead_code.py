import onnx_ir as ir

from fusions.analysis.schemas import signature_of
from fusions.graph import detach, drop_unread_initializers, is_used, subgraphs
from fusions.rewrite import Pass, Stage, Workspace, transform


@transform(stage=Stage.NORMALIZE)
def dead_code_elimination(workspace: Workspace, this: Pass) -> bool:
    """Remove nodes and initializers that no output depends on. Unknown operators stay."""

    def sweep(graph: ir.Graph) -> bool:
        dead, changed = [], False
        for node in reversed(graph):
            if (
                any(map(is_used, node.outputs))
                or signature_of(node, workspace.model) is None
                or not this.may_touch(workspace, node)
            ):
                for inner in subgraphs(node):
                    changed |= sweep(inner)
            else:
                dead.append(node)
                detach(node)
        graph.remove(dead)
        return drop_unread_initializers(graph) or bool(dead) or changed

    return sweep(workspace.model.graph)
