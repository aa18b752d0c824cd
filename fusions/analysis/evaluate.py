"""Compute with constants on ONNX Runtime's CPU provider, so that folding changes no result."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir
import onnxruntime

from fusions.graph import Array, constant, operands


def evaluate(
    nodes: Sequence[ir.Node], model: ir.Model, given: Mapping[ir.Value, Array] | None = None
) -> list[Array] | None:
    """Run nodes on constants and `given`. Return the last one's outputs, if it can be run."""
    names: dict[ir.Value, str] = {}
    graph = onnx.GraphProto(name="constants")
    for node in nodes:
        for value in operands(node):
            if value not in names:
                content = given[value] if given and value in given else constant(value)
                tensor = ir.serde.serialize_tensor(ir.tensor(content))  # type: ignore[arg-type]
                tensor.name = names[value] = f"v{len(names)}"
                graph.initializer.append(tensor)
        for value in node.outputs:
            names[value] = f"v{len(names)}" if value.name else ""
        graph.node.add(
            op_type=node.op_type,
            input=["" if value is None else names[value] for value in node.inputs],
            output=[names[value] for value in node.outputs],
            attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
        )
    graph.output.extend(onnx.ValueInfoProto(name=names[v]) for v in nodes[-1].outputs if v.name)
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    proto = onnx.ModelProto(ir_version=10, graph=graph, opset_import=[opset])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        return list(session.run(None, {}))
    except Exception:  # The runtime's errors share no narrower base.
        return None
