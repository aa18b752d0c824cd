from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import onnx_ir as ir

from fusions.graph import attributes, graphs, initializer, kind
from fusions.rewrite import Editor, planner
from fusions.weights import Tensor, identity

_PLAIN = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@planner()
def constant_lifting(editor: Editor) -> None:
    """Stores the value of each Constant node as a weight, as the runtime does on loading."""
    editor.restructure(partial(_lift, may_touch=editor.may_touch))


def _lift(model: ir.Model, may_touch: Callable[[ir.Node], bool]) -> bool:
    changed = model.ir_version < 4
    for graph in graphs(model.graph):
        if model.ir_version < 4:
            # IR 3 lists every initializer as an input, yet none can be overridden.
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        lifted, made = [], dict[Hashable, ir.Value]()
        for node in graph:
            tensor = _content(node) if kind(node) == "Constant" else None
            if tensor is None or (old := node.outputs[0]).is_graph_output():
                continue
            if may_touch(node):
                if (content := identity(tensor)) not in made:
                    made[content] = initializer(old.name, tensor)
                    graph.initializers.add(made[content])
                old.replace_all_uses_with(made[content])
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
