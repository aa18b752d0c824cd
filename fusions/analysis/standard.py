"""Types and shapes from the ONNX standard's own inference, for operators with no rule of ours."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.analysis.fact import MAX_ITEMS, UNKNOWN, Fact, Site
from fusions.graph import Type, array

AGREED = frozenset(
    {"Gemm", "Einsum", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
    | {"ArgMax", "ArgMin", "DepthToSpace", "SpaceToDepth", "GridSample", "NonZero", "Size"}
    | {"BatchNormalization", "InstanceNormalization", "LpNormalization", "LRN", "Dropout"}
    | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "LSTM", "GRU", "RNN"}
    | {"Constant", "PRelu", "CastLike", "Hardmax", "EyeLike", "OneHot", "Attention"}
)
"""The operators whose lengths onnx infers as the runtime computes them, which a test holds them
to. For all others, only the type and the rank are taken from it."""


def infer(site: Site) -> list[Fact]:
    node, schema = site.node, site.signature.standard
    nothing = [UNKNOWN] * len(node.outputs)
    if schema is None or any(f and f.dtype is None and f.container is None for f in site.facts):
        return nothing
    names: dict[Dim, str] = {}
    types, data = {}, {}
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    for index, (value, fact) in enumerate(zip(node.inputs, site.facts)):
        proto.input.append("" if fact is None else f"i{index}")
        if fact is not None:
            types[f"i{index}"] = _to_proto(fact, names)
            if (content := _content(value, fact)) is not None:
                data[f"i{index}"] = onnx.numpy_helper.from_array(content)
    proto.output.extend(f"o{index}" if each.name else "" for index, each in enumerate(node.outputs))
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return nothing
    meanings = {name: dim for dim, name in names.items()}
    return [
        _from_proto(inferred[name], site, index, meanings) if name in inferred else UNKNOWN
        for index, name in enumerate(proto.output)
    ]


def container(declared: onnx.TypeProto) -> Fact:
    """Return the fact for a value that is not a tensor, without the shapes of what it holds."""
    inner: Any = declared
    while (which := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, which).elem_type
    if which == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return Fact(container=declared.SerializeToString())


def _content(value: ir.Value | None, fact: Fact) -> np.ndarray | None:
    numbers = dims.static(fact.items)
    if numbers is not None and fact.dtype is not None:
        return np.array(numbers, fact.dtype.numpy()).reshape(dims.static(fact.shape) or ())
    return None if fact.dtype == Type.STRING else array(value, MAX_ITEMS)


def _to_proto(fact: Fact, names: dict[Dim, str]) -> onnx.TypeProto:
    if fact.dtype is None:
        return onnx.TypeProto.FromString(fact.container or b"")
    shape = [
        dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}")
        for dim in fact.shape or ()
    ]
    return onnx.helper.make_tensor_type_proto(fact.dtype, None if fact.shape is None else shape)


def _from_proto(found: onnx.TypeProto, site: Site, output: int, meanings: dict[str, Dim]) -> Fact:
    if not found.HasField("tensor_type"):
        return container(found) if found.WhichOneof("value") else UNKNOWN
    tensor = found.tensor_type
    dtype = Type(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Fact(dtype)
    lengths = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else meanings.get(dim.dim_param)
        for dim in tensor.shape.dim
    ]
    agreed = site.node.op_type in AGREED
    if site.node.op_type == "Attention":  # onnx takes a length that it does not know for 0.
        agreed, lengths = output < 3, [length or None for length in lengths]
    return Fact(dtype, site.named(lengths if agreed else [None] * len(lengths), output))
