"""A model in fp16 takes and returns its caches in fp16, as Transformers.js expects."""

import onnx_ir as ir

from fusions.graph import Type, producer, subgraphs, uses
from fusions.rewrite.names import Names
from fusions.runtime.feeds import caches


def narrow_caches(model: ir.Model) -> bool:
    """Return whether there were any. The casts that this adds go once their neighbours are fp16."""
    names, wanted, graph = Names(model), caches(model), model.graph
    inputs, outputs = (
        [value for value in side if value.name in wanted and value.dtype == Type.FLOAT]
        for side in (graph.inputs, graph.outputs)
    )
    for value in inputs:
        readers, cast = list(uses(value)), _cast(value, Type.FLOAT, names)
        value.type = ir.TensorType(Type.FLOAT16)
        graph.insert_before(graph[0], cast)
        for reader, index in readers:
            reader.replace_input_with(index, cast.outputs[0])
    for value in (value for value in outputs if value not in inputs):
        _narrow_output(graph, value, names)
    return bool(inputs or outputs)


def _narrow_output(graph: ir.Graph, value: ir.Value, names: Names) -> None:
    choice = producer(value, "If")
    if choice is not None and choice.graph is graph and not uses(value):
        for branch in subgraphs(choice):
            _narrow_output(branch, branch.outputs[value.index() or 0], names)
        value.type = ir.TensorType(Type.FLOAT16)
        return
    graph.append(cast := _cast(value, Type.FLOAT16, names))
    narrow = cast.outputs[0]
    graph.outputs[graph.outputs.index(value)], narrow.shape = narrow, value.shape
    if value.graph is graph and value.producer() is not None:
        narrow.name, value.name = value.name, narrow.name


def _cast(value: ir.Value, dtype: Type, names: Names) -> ir.Node:
    result = ir.Value(name=names.value(f"{value.name}/Cast_output"), type=ir.TensorType(dtype))
    name = names.node(f"{value.name}/Cast")
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)
