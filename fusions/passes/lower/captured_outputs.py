from functools import partial

import onnx_ir as ir

from fusions.analysis.operators import GQA
from fusions.graph import FLOATS, Type, kind
from fusions.rewrite import Editor, Match, Replacement, planner


@planner(moves=True)
def captured_output_copying(editor: Editor) -> None:
    """A captured graph does not replay the plain copy that a final Reshape makes; under
    `--graph-capture` this pass ends each output in a kernel that does get replayed."""
    outputs = editor.facts.model.graph.outputs
    for index in range(len(outputs)) if editor.target.graph_capture else ():
        node, op_type = outputs[index].producer(), _copier(editor, outputs[index].dtype)
        if node is None or (kind(node) == GQA and outputs[index].index()):
            continue  # A present must stay in its past's buffer.
        if op_type and (kind(node), len(node.inputs)) != (op_type, 2):
            editor.apply(node, partial(_copied, output=outputs[index], op_type=op_type))


def _copied(m: Match, output: ir.Value, op_type: str) -> Replacement:
    m.shares = False
    changes = dict(zip(m.root.outputs, m.copy_all(m.root)))
    return changes | {output: m.emit(op_type, changes[output], changes[output])[0]}


def _copier(editor: Editor, dtype: Type | None) -> str | None:
    """Name an operator for which op(x, x) is x, and which no optimizer takes for a no-op."""
    if dtype == Type.BOOL:
        return "And"
    counts = dtype in (Type.INT32, Type.INT64) and editor.opset >= 12
    return "Max" if dtype in FLOATS or counts else None
