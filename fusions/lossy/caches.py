"""A model in fp16 takes and returns its caches in fp16, as Transformers.js expects."""

import onnx_ir as ir

from fusions.conventions import caches
from fusions.graph import Type, uses
from fusions.rewrite.names import Names
from fusions.rewrite.outputs import wrap_output


def narrow_caches(model: ir.Model) -> bool:
    """Return whether there were any. The casts that this adds go once their neighbours are fp16."""
    names, wanted, graph = Names(model), caches(model), model.graph
    inputs, outputs = (
        [value for value in side if value.name in wanted and value.dtype == Type.FLOAT]
        for side in (graph.inputs, graph.outputs)
    )
    for value in inputs:
        wide = ir.Value(name=names.value(f"{value.name}/Cast_output"), type=value.type)
        readers, cast = list(uses(value)), _cast(graph, value, wide)
        cast.name = names.node(f"{value.name}/Cast")
        value.type = ir.TensorType(Type.FLOAT16)
        graph.insert_before(graph[0], cast)
        for reader, index in readers:
            reader.replace_input_with(index, wide)
    for value in (value for value in outputs if value not in inputs):
        wrap_output(graph, value, names, _narrow, _cast)
    return bool(inputs or outputs)


def _narrow(value: ir.Value) -> ir.Value:
    return ir.Value(type=ir.TensorType(Type.FLOAT16), shape=value.shape)


def _cast(_: ir.Graph, value: ir.Value, result: ir.Value) -> ir.Node:
    return ir.node("Cast", [value], {"to": int(result.dtype or 0)}, outputs=[result])
