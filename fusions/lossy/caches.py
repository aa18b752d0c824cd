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
        readers, cast = list(uses(value)), _cast(value, Type.FLOAT)
        cast.name = names.node(f"{value.name}/Cast")
        cast.outputs[0].name = names.value(f"{cast.name}_output")
        value.type = ir.TensorType(Type.FLOAT16)
        graph.insert_before(graph[0], cast)
        for reader, index in readers:
            reader.replace_input_with(index, cast.outputs[0])
    for value in (value for value in outputs if value not in inputs):
        wrap_output(graph, value, names, lambda _, each: _cast(each, Type.FLOAT16))
    return bool(inputs or outputs)


def _cast(value: ir.Value, dtype: Type) -> ir.Node:
    result = ir.Value(type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result])
