"""Hazards of standard operators, other than those that slide a window."""

from fusions.analysis import dims
from fusions.analysis.fact import Site, paired
from fusions.graph import Type
from fusions.providers.hazard import (
    EMPTY,
    Answer,
    Bound,
    Catalogue,
    Device,
    Way,
    all_of,
    any_of,
    differs,
    equals,
    exceeds,
    has_elements,
)
from fusions.providers.profiles import common, shared

hazard = Catalogue()
_NO_SHADER, _BUFFERS = "raw_hash_map|ShaderModule", "storage buffers"
_ORDERINGS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Equal", *_ORDERINGS)

shared.enter_arithmetic_faults(hazard)
hazard("Softmax", error="component", ways=(Way.FLATTENED,))(shared.old_softmax)
hazard(*shared.LAYER_NORMS, error="must match", rare=True, ways=(Way.FULL_OPERANDS,))(
    shared.broadcast_scale
)
hazard("Split", "Einsum", error=_BUFFERS, ways=(Way.IN_STAGES, Way.ON_CPU))(shared.many_buffers)
hazard("Einsum", ways=(Way.ON_CPU,))(shared.inner_ellipsis)
hazard("DequantizeLinear", until="1.31", ways=(Way.ANOTHER_AXIS,))(shared.blocked_vector)
hazard("DFT", rare=True, costly=True)(shared.rough_transform)
hazard("MatMul", until="1.29", ways=(Way.ANOTHER_AXIS,))(shared.vector_operand)
hazard("Pad", until="1.28", ways=(Way.GATHERED,))(common.early_wrap)


@hazard("Slice", ways=(Way.GATHERED,))
def slice_backwards(node: Site, on: Device) -> Answer:
    """A slice backwards always starts from the last element."""
    steps = node.numbers("steps") or ()
    if min(steps, default=1) > 0:
        return Answer.NO
    axes = node.axes(len(node.shape())) or range(len(steps))
    return any_of(
        *(
            start != -1 and exceeds(node, node.length(0, axis), start + 1)
            for axis, start, step in paired(axes, node.items("starts"), steps)
            if step < 0
        )
    )


@hazard("Split", error="num_outputs", rare=True, ways=(Way.SPELT_OUT,), weakness=EMPTY)
def empty_split(node: Site, on: Device) -> Answer | bool:
    """The kernel does not split an empty axis into `num_outputs` parts."""
    length = node.length(0, node.attribute("axis", 0)) if node.attribute("num_outputs") else 1
    return equals(node, length, 0)


@hazard("Pad", ways=(Way.SEPARATE_CROPPING,))
def wrap_and_crop(node: Site, on: Device) -> bool:
    """The kernel wraps round to elements that negative padding has removed."""
    return node.attribute("mode") == "wrap" and min(node.numbers("pads") or [0]) < 0


@hazard("Gemm", error="crashed", ways=(Way.FULL_OPERANDS,))
def scalar_addend(node: Site, on: Device) -> bool:
    """The kernel crashes on an addend of rank 0."""
    return node.has("C") and node.shape("C") == ()


@hazard("ThresholdedRelu", error=_NO_SHADER, ways=(Way.IN_FP32,))
def fp16_threshold(node: Site, on: Device) -> bool:
    """The shader does not compile in fp16."""
    return node.dtype() == Type.FLOAT16


@hazard("HardSigmoid", "HardSwish", until="1.23", error="WGSL", costly=True, ways=(Way.IN_FP32,))
def fp16_hard_sigmoid(node: Site, on: Device) -> bool:
    """The shader does not compile in fp16."""
    return node.dtype() == Type.FLOAT16


@hazard("CumSum", until="1.23", error="with code", ways=(Way.SPELT_OUT,))
def long_axis(node: Site, on: Device) -> bool:
    """The kernel takes its axis only as an int32."""
    return node.dtype("axis") == Type.INT64


@hazard("Where", until="1.24", error=f"{_NO_SHADER}|WGSL", ways=(Way.EQUAL_RANKS,))
def scalar_condition(node: Site, on: Device) -> bool:
    """The shader does not compile for a condition of rank 0, unless the result has that rank."""
    ranks = [len(each.shape) if each and each.shape is not None else None for each in node.facts]
    return ranks[0] == 0 and any(ranks)


@hazard(*_BINARY, until="1.28", error="SizeFromDimension|with code", ways=(Way.EQUAL_RANKS,))
def shared_axes(node: Site, on: Device) -> Answer | bool:
    """The kernel fails on shapes such as [B, 1, 6, 6] and [6, 6], which share a number of elements
    that divides by 4, in rows that do not."""
    known = [each.shape for each in node.facts if each and each.shape is not None]
    short, long = sorted(known, key=len) if len(known) == 2 else ((), ())
    if not 2 <= len(short) <= len(long) - 2:
        return False
    may_match = (1 not in (a, b) or a == b for a, b in zip((1, *short), long[-len(short) - 1 :]))
    count, width = dims.product(short), short[-1]
    return all_of(
        all(may_match),
        count % 4 == 0 if isinstance(count, int) else Answer.MAYBE,
        width % 4 != 0 if isinstance(width, int) else Answer.MAYBE,
    )


@hazard("Pow", error=_NO_SHADER, ways=(Way.FULL_OPERANDS,))
def power_by_rows(node: Site, on: Device) -> Answer | bool:
    """The shader does not compile if one operand has a single number for each row, and the rows of
    the other divide into vectors of four."""
    if any(each and each.shape in ((), (1,)) for each in node.facts):
        return False
    widths = [node.length(index, -1) for index in range(2)]
    if 1 not in widths or widths == [1, 1]:
        return False
    (other,) = (each for each in widths if each != 1)
    return other % 4 == 0 if isinstance(other, int) else Answer.MAYBE


@hazard("Expand", error=_NO_SHADER, ways=(Way.ON_CPU,))
def expanded_bytes(node: Site, on: Device) -> Answer | bool:
    """The shader does not compile for a single byte."""
    return node.dtype() == Type.UINT8 and all_of(True, *(equals(node, n, 1) for n in node.shape()))


@hazard("RotaryEmbedding", ways=(Way.FULL_OPERANDS,))
def rotary_shared_table(node: Site, on: Device) -> Answer | bool:
    """Without position ids, tables that are shared by the batch give wrong values."""
    if node.has("position_ids"):
        return False
    rows = node.length("cos_cache", 0)
    return all_of(equals(node, rows, 1), differs(node, rows, node.length("X", 0)))


@hazard("LSTM", "GRU", error="activation", ways=(Way.STEP_BY_STEP,))
def recurrent_activation(node: Site, on: Device) -> bool:
    """The kernel knows no activations but Sigmoid, Tanh and Relu."""
    return not {"sigmoid", "tanh", "relu"}.issuperset(
        map(str.lower, node.attribute("activations", ()))
    )


@hazard("LSTM", ways=(Way.STEP_BY_STEP,))
def clipped_peepholes(node: Site, on: Device) -> bool:
    """With peepholes, the kernel applies `clip` at another point than the CPU."""
    return node.has("P") and node.attribute("clip") is not None


@hazard("LSTM", "GRU", error=_BUFFERS, ways=(Way.BIAS_IN_WEIGHTS, Way.STEP_BY_STEP))
def recurrent_buffers(node: Site, on: Device) -> bool:
    """The kernel binds seven tensors and each optional one, and the standard allows only eight."""
    count = 7 + sum(map(node.has, ("B", "P", "sequence_lens"))) + bool(node.result("Y"))
    return on.limits.buffers is not None and count > on.limits.buffers


@hazard(
    *("DequantizeLinear", "InstanceNormalization", "TopK"),
    error="Invalid dispatch group size",
    rare=True,
    ways=shared.AROUND_EMPTY,
    weakness=EMPTY,
)
@hazard(
    *("ReduceMax", "ReduceMin"),
    name="empty-extreme",
    error="null or empty",
    rare=True,
    ways=shared.AROUND_EMPTY,
    weakness=EMPTY,
)
@hazard(
    "ScatterND",
    name="empty-scatter",
    error="crashed|dispatch",
    rare=True,
    ways=shared.AROUND_EMPTY,
    weakness=EMPTY,
)
def empty_input(node: Site, on: Device) -> Answer:
    """The kernel fails on a tensor without elements."""
    return shared.is_empty(node, node.shape())


@hazard(
    "Softmax", error="crashed|dispatch|by zero", rare=True, ways=shared.AROUND_EMPTY, weakness=EMPTY
)
def empty_softmax(node: Site, on: Device) -> list[Bound]:
    """The kernel fails on an empty tensor, and crashes if its rows have no elements."""
    return has_elements(
        node, "on a GPU a Softmax has no elements; --level 1 lifts that", *node.shape()
    )


@hazard("MatMul", error="broadcast", rare=True, ways=(Way.ANOTHER_AXIS,), weakness=EMPTY)
def empty_times_vector(node: Site, on: Device) -> Answer | bool:
    """The kernel rejects the product of an empty matrix and a vector."""
    vector = node.fact(1)
    is_vector = vector is not None and vector.shape is not None and len(vector.shape) == 1
    return is_vector and shared.is_empty(node, node.shape()[:-1])
