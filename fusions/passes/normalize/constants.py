import numpy as np
import onnx_ir as ir

from fusions.graph import attributes, graphs, initializer, kind
from fusions.rewrite import Pass, Stage, Workspace, transform
from fusions.weights import Tensor

_PLAIN = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@transform(stage=Stage.NORMALIZE)
def constant_lifting(workspace: Workspace, this: Pass) -> bool:
    """Turn Constant nodes into initializers, as the runtime does on loading."""
    model = workspace.model
    changed = model.ir_version < 4
    for graph in graphs(model.graph):
        if model.ir_version < 4:
            # IR 3 lists every initializer as an input, yet none can be overridden.
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        lifted = []
        for node in graph:
            tensor = _content(node) if kind(node) == "Constant" else None
            if tensor is None or (old := node.outputs[0]).is_graph_output():
                continue
            if this.may_touch(workspace, node):
                new = initializer(old.name, tensor)
                graph.initializers.add(new)
                old.replace_all_uses_with(new)
                lifted.append(node)
        graph.remove(lifted)
        changed |= bool(lifted)
    model.ir_version = max(model.ir_version, 4)
    return changed


def _content(node: ir.Node) -> Tensor | None:
    for name, given in attributes(node).items():
        if name == "value":
            tensor: Tensor = given
            return tensor
        if name in _PLAIN:
            return ir.Tensor(np.array(given, _PLAIN[name]))
    return None
