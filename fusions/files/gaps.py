"""Carry through onnx-ir what it would drop or refuse.

Sparse initializers, sparse and binary attributes, map types and training information are
disguised as things that it does keep, and restored when the model becomes protobuf again.
"""

import base64
import logging
from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TypeProto

from fusions.errors import ModelError
from fusions.files.framing import MAX_NESTING, too_deep

CARRIED = "fusions.carried"
_UNREADABLE = (AttributeProto.SPARSE_TENSOR, AttributeProto.SPARSE_TENSORS)
_SUSPECT = (*_UNREADABLE, AttributeProto.STRINGS, AttributeProto.TYPE_PROTO)

# It warns of invalid models, which we go on to refuse in one message of our own.
logging.getLogger(ir.serde.__name__).addHandler(logging.NullHandler())

Body = GraphProto | onnx.FunctionProto


def from_proto(proto: ModelProto) -> ir.Model:
    """Convert a model, which is changed in the process and then belongs to the result."""
    for body in list(_bodies(proto)):
        for declared in _types(body):
            if _has_map(declared):
                name = base64.b64encode(declared.SerializeToString()).decode()
                declared.CopyFrom(TypeProto(opaque_type={"domain": CARRIED, "name": name}))
        if isinstance(body, GraphProto):
            if not all(tensor.name for tensor in body.initializer):
                raise ModelError("an initializer has no name")
            _hide_sparse_initializers(body)
        for node in body.node:
            for each in node.attribute:
                if each.type in _SUSPECT and _is_unreadable(each):
                    each.CopyFrom(_disguise(each))
    model = ir.serde.deserialize_model(proto)
    if proto.training_info:
        training = ModelProto(training_info=proto.training_info).SerializeToString()
        model.metadata_props[CARRIED] = base64.b64encode(training).decode()
    return model


def to_proto(model: ir.Model) -> ModelProto:
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise invalid(error) from error
    for body in list(_bodies(proto)):
        for declared in _types(body):
            if declared.opaque_type.domain == CARRIED:
                declared.ParseFromString(base64.b64decode(declared.opaque_type.name))
        for tensor in body.initializer if isinstance(body, GraphProto) else ():
            _drop_repeated_metadata(tensor)
        for node in list(body.node):
            for each in node.attribute:
                _drop_repeated_metadata(each.t)
                if each.name.startswith(CARRIED):
                    each.ParseFromString(bytes(each.ints[:]))
            if node.domain == CARRIED and isinstance(body, GraphProto):
                body.sparse_initializer.append(node.attribute[0].sparse_tensor)
                body.node.remove(node)
    for entry in list(proto.metadata_props):
        if entry.key == CARRIED:
            proto.MergeFromString(base64.b64decode(entry.value))
            proto.metadata_props.remove(entry)
    return proto


def invalid(error: BaseException) -> ModelError:
    """Report the first cause of one of onnx-ir's errors, which come wrapped many times."""
    while error.__cause__ is not None:
        error = error.__cause__
    return ModelError(f"the model is invalid: {str(error).partition(chr(10))[0][:300]}")


def is_trainable(model: ir.Model) -> bool:
    return CARRIED in model.metadata_props


def external_entries(proto: ModelProto) -> Iterator[onnx.StringStringEntryProto]:
    """Yield what each tensor that lies in another file says about its place there."""
    for body in _bodies(proto):
        tensors = [t for node in body.node for a in node.attribute for t in (a.t, *a.tensors)]
        if isinstance(body, GraphProto):
            tensors += body.initializer
            tensors += [t for each in body.sparse_initializer for t in (each.values, each.indices)]
        for tensor in tensors:
            yield from tensor.external_data


def _bodies(proto: ModelProto) -> Iterator[Body]:
    pending: list[tuple[Body, int]] = [(proto.graph, 0), *((each, 0) for each in proto.functions)]
    while pending:
        body, depth = pending.pop()
        if depth > MAX_NESTING:
            raise too_deep()
        yield body
        for node in body.node:
            for each in node.attribute:
                if each.type == AttributeProto.GRAPH:
                    pending.append((each.g, depth + 1))
                elif each.type == AttributeProto.GRAPHS:
                    pending.extend((graph, depth + 1) for graph in each.graphs)


def _types(body: Body) -> Iterator[TypeProto]:
    interface = (*body.input, *body.output) if isinstance(body, GraphProto) else ()
    return (info.type for info in (*interface, *body.value_info))


def _has_map(declared: TypeProto) -> bool:
    which = declared.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _has_map(getattr(declared, which).elem_type)
    return declared.HasField("map_type")


def _is_unreadable(each: AttributeProto) -> bool:
    binary = any(text.decode(errors="replace").encode() != text for text in each.strings)
    return each.type in _UNREADABLE or binary or _has_map(each.tp)


def _disguise(each: AttributeProto) -> AttributeProto:
    return AttributeProto(
        name=f"{CARRIED}.{each.name}", type=AttributeProto.INTS, ints=list(each.SerializeToString())
    )


def _drop_repeated_metadata(tensor: onnx.TensorProto) -> None:
    """onnx-ir writes the metadata of a tensor that it read a second time."""
    if tensor.metadata_props:
        entries = {entry.key: entry.value for entry in tensor.metadata_props}
        onnx.helper.set_metadata_props(tensor, entries)


def _hide_sparse_initializers(graph: GraphProto) -> None:
    """Turn each into a node. One that is the default of an input defines no value."""
    inputs = {info.name for info in graph.input}
    for sparse in reversed(graph.sparse_initializer):
        name = sparse.values.name
        node = NodeProto(op_type="SparseInitializer", domain=CARRIED)
        node.output.extend(() if name in inputs else (name,))
        node.attribute.append(onnx.helper.make_attribute("value", sparse))
        graph.node.insert(0, node)
    graph.ClearField("sparse_initializer")
