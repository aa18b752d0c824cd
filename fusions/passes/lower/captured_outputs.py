import onnx_ir as ir

from fusions.graph import FLOATS, Type, kind
from fusions.rewrite import Pass, Stage, Workspace
from fusions.rewrite.passes import transform


@transform(stage=Stage.LAST)
def captured_output_copying(workspace: Workspace, this: Pass) -> bool:
    """Under graph capture, end each output in a kernel that copies it. A replay leaves out the
    plain copy that a final Reshape makes, and the runtime's own optimizer may add one."""
    if not workspace.target.graph_capture:
        return False
    workspace.refresh()
    graph, changed = workspace.model.graph, False
    for output in dict.fromkeys(graph.outputs):
        node = output.producer()
        op_type = _copier(workspace, output.dtype)
        if node is None or op_type is None or not this.may_touch(workspace, node):
            continue
        if kind(node) == op_type and len(node.inputs) == 2:
            continue
        copy = ir.Value(name=output.name, shape=output.shape, type=output.type)
        copy.doc_string = output.doc_string
        copy.metadata_props.update(output.metadata_props)
        output.name = workspace.names.value(f"{copy.name}/uncopied")
        name = workspace.names.node(f"{copy.name}/{op_type}")
        graph.append(ir.node(op_type, [output, output], outputs=[copy], name=name))
        graph.outputs[:] = [copy if each is output else each for each in graph.outputs]
        changed = True
    return changed


def _copier(workspace: Workspace, dtype: Type | None) -> str | None:
    """Name an operator for which op(x, x) is x, and which no optimizer takes for a no-op."""
    if dtype == Type.BOOL:
        return "And"
    counts = dtype in (Type.INT32, Type.INT64) and workspace.opset >= 12
    return "Max" if dtype in FLOATS or counts else None
