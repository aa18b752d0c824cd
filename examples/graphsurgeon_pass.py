"""A function over an onnx-graphsurgeon graph, as a pass."""

import onnx

import fusions
from fusions import testing


@fusions.graphsurgeon_pass
def flat_leaky_relu(graph):
    for node in graph.nodes:
        if node.op == "LeakyRelu" and node.attrs.get("alpha") == 0:
            node.op, node.attrs = "Relu", {}


model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    g (float[N] x) => (float[N] y) { y = LeakyRelu <alpha = 0.0> (x) }
""")
result = fusions.optimize(model, ep="webgpu", pipeline=fusions.Pipeline().add(flat_leaky_relu))
testing.assert_op_counts(result, Relu=1, LeakyRelu=0)
testing.assert_owners(result, Relu="webgpu")
