"""Seeded changes that turn a model which fuses into one that almost does."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_SIBLINGS = [
    ["Add", "Sub", "Mul", "Div", "Max", "Min"],
    ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"],
    ["Tanh", "Erf", "Sigmoid", "Neg", "Abs", "Sin", "Cos", "Identity"],
    ["Sqrt", "Reciprocal", "Exp"],
    ["ReduceMean", "ReduceMax"],
    ["And", "Or", "Xor"],
    ["Softmax", "LogSoftmax"],
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def change_constant(model, rng):
    tensor = pick(rng, [each for each in model.graph.initializer if np.prod(each.dims) <= 8])
    content = numpy_helper.to_array(tensor).copy()
    flat, at = content.reshape(-1), rng.integers(max(content.size, 1))
    if content.dtype.kind == "f":
        flat[at] = pick(rng, [flat[at] * 1.02, -flat[at], 0, 1, 2, 0.5, -100, -np.inf])
    else:
        flat[at] = pick(rng, [int(flat[at]) // 2, 0, 1, 2, 3, -1, -2, flat[0], flat[-1]])
    tensor.CopyFrom(numpy_helper.from_array(content, tensor.name))


def reshape_constant(model, rng):
    tensor = pick(rng, model.graph.initializer)
    content = numpy_helper.to_array(tensor)
    options = [content[None], content[..., None], content[None, None, None], content.ravel()[:1]]
    tensor.CopyFrom(numpy_helper.from_array(pick(rng, options), tensor.name))


def expose_constant(model, rng):
    tensor = pick(rng, [t for t in model.graph.initializer if t.data_type == TensorProto.FLOAT])
    model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    model.graph.initializer.remove(tensor)


def change_attribute(model, rng):
    found = pick(rng, [each for node in model.graph.node for each in node.attribute])
    if found.name == "to":
        found.i = pick(rng, [1, 6, 7, 9, 10, 11, 3])
    elif found.name == "perm":
        found.ints[:] = rng.permutation(found.ints).tolist()
    elif found.type == found.INT:
        found.i = pick(rng, [0, 1, 2, 3, -1, -2])
    elif found.type == found.INTS:
        found.ints[rng.integers(len(found.ints))] = pick(rng, [0, 1, 2, -1, -2])
    elif found.type == found.FLOAT:
        found.f *= pick(rng, [0.5, 100])


def change_dimension(model, rng):
    dim = pick(rng, [dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim])
    new = pick(rng, [1, 1, 2, 3, "other", "batch_one"])
    setattr(dim, "dim_value" if isinstance(new, int) else "dim_param", new)


def fix_dimension(model, rng):
    dims = [dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim]
    name, length = pick(rng, [d.dim_param for d in dims if d.dim_param]), pick(rng, [1, 2, 8, 33])
    for dim in dims:
        if dim.dim_param == name:
            dim.dim_value = length


def swap_operands(model, rng):
    node = pick(rng, [node for node in model.graph.node if len(node.input) > 1])
    node.input[-1], node.input[-2] = node.input[-2], node.input[-1]


def change_operator(model, rng):
    node, family = pick(
        rng, [(n, f) for n in model.graph.node for f in _SIBLINGS if n.op_type in f]
    )
    node.op_type = pick(rng, family)


def rewire(model, rng):
    index = rng.integers(len(model.graph.node))
    node = model.graph.node[index]
    earlier = [name for each in model.graph.node[:index] for name in each.output]
    node.input[rng.integers(len(node.input))] = pick(
        rng, [*earlier, model.graph.input[0].name][-6:]
    )


def add_reader(model, rng):
    index = rng.integers(len(model.graph.node))
    name, new = model.graph.node[index].output[0], f"extra{len(model.graph.output)}"
    if op := pick(rng, [None, "Identity", "Shape", "Neg"]):
        model.graph.node.insert(index + 1, helper.make_node(op, [name], [new]))
    if op or name not in [info.name for info in model.graph.output]:
        model.graph.output.append(onnx.ValueInfoProto(name=new if op else name))


def pin_owner(model, rng):
    owner = pick(rng, ["CPU", "WebGpu", "Js"]) + "ExecutionProvider"
    for node in pick(rng, [model.graph.node, [pick(rng, model.graph.node)]]):
        if not node.metadata_props:
            node.metadata_props.add(key="fusions.provider", value=owner)


def change_type(model, rng):
    new = pick(rng, [TensorProto.FLOAT16, TensorProto.DOUBLE])
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            dtype = helper.tensor_dtype_to_np_dtype(new)
            content = numpy_helper.to_array(tensor).astype(np.float64)
            limit = float(np.finfo(dtype).max)
            content = np.where(np.isfinite(content), content.clip(-limit, limit), content)
            tensor.CopyFrom(numpy_helper.from_array(content.astype(dtype), tensor.name))
    for info in model.graph.input:
        if info.type.tensor_type.elem_type == TensorProto.FLOAT:
            info.type.tensor_type.elem_type = new
    for each in (each for node in model.graph.node for each in node.attribute):
        if each.name == "to" and each.i == TensorProto.FLOAT:
            each.i = new


def change_opset(model, rng):
    model.opset_import[0].version = pick(rng, [11, 12, 13, 14, 16, 20, 22, 23, 25])


MUTATIONS = [
    *(change_constant, reshape_constant, expose_constant, change_attribute, change_dimension),
    *(fix_dimension, swap_operands, change_operator, rewire, add_reader, pin_owner),
    *(change_type, change_opset, change_attribute, change_constant),
]


def mutated(original, rng):
    """Apply one to three mutations. The result may well be invalid."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for info in model.graph.output:
        info.ClearField("type")
    for _ in range(rng.integers(1, 4)):
        try:
            with np.errstate(all="ignore"):
                pick(rng, MUTATIONS)(model, rng)
        except (ValueError, IndexError, OverflowError):
            continue  # The model has nothing that this mutation applies to.
    return model
