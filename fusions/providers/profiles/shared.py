"""Conditions that both WebGPU backends have, since one was ported from the other."""

import math
import re

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.axes import reduced_axes, softmax_axis
from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.analysis.operators import RESHAPES
from fusions.analysis.ranges import Ranges
from fusions.analysis.windows import padded_windows, pads_itself, resized_axes, windows
from fusions.graph import Type, array, operands, producer
from fusions.providers.hazard import (
    FP16_STATISTICS,
    SOFTMAX_FLOOR,
    Answer,
    Bound,
    Catalogue,
    Device,
    Way,
    all_of,
    any_of,
    differs,
    equals,
    fused,
)

CONVOLUTIONS = ("Conv", fused("FusedConv"))
POOLS = ("MaxPool", "AveragePool")
GLOBAL_POOLS = ("GlobalMaxPool", "GlobalAveragePool")
LAYER_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
SUMMING = ("ReduceMean", "ReduceL2", "ReduceLogSum", "AveragePool", "GlobalAveragePool")
"""Their results are far smaller than the sums that they form."""
SUMS = ("ReduceSum", "ReduceL1", "ReduceSumSquare")
MAPPING = ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
"""They change each element, besides adding them up."""

_EXACT_TERMS, _LONG_AXIS = 256, 1024
_MASKING, _MASK_DEPTH = ("Add", "Where", "Max", "Cast", "Expand", "Pad", *RESHAPES), 6
"""What lies between a mask and its Softmax, and how many of those."""

_CAST_ON_DEVICE = (Type.FLOAT, Type.FLOAT16, Type.INT32, Type.UINT32, Type.BOOL)

AROUND_EMPTY = (Way.PRECOMPUTED, Way.ONE_MORE_ROW)


def is_empty(node: Site, shape: tuple[Dim, ...]) -> Answer:
    return any_of(*(equals(node, length, 0) for length in shape))


def is_plain_conv(node: Site) -> bool:
    return node.attribute("group", 1) == 1 and len(node.shape("W")) <= 4


def is_pointwise(node: Site) -> bool:
    """Return whether the kernel takes a convolution for a matrix product over the channels."""
    sizes = [node.fixed("W", axis) for axis in range(2, len(node.shape("W")))]
    befores = node.attribute("pads", ())[: len(sizes)]
    return max(*sizes, *node.attribute("strides", [1])) == 1 and not any(befores)


def pointwise_end_padding(node: Site, on: Device) -> bool:
    """A 1x1 convolution ignores padding that is only at the ends."""
    if not any(node.attribute("pads", ())) or not is_plain_conv(node):
        return False
    return is_pointwise(node)


def end_padding_of_small_image(node: Site, on: Device) -> Answer | bool:
    """On an image the size of its kernel, a convolution ignores padding only at the ends."""
    if not (pads_itself(node) or any(node.attribute("pads", ()))) or not is_plain_conv(node):
        return False
    is_small = all_of(*(equals(node, each.length, each.size) for each in windows(node)))
    found = padded_windows(node) if is_small else []
    matters = any(each.after >= each.stride or each.reach > each.size for each in found)
    return all_of(is_small, matters and not any(each.before for each in found))


def conv_rank(node: Site, on: Device) -> bool:
    """The provider claims convolutions over four axes, and then fails on them."""
    return len(node.shape("W")) > 5


def grouped_3d(node: Site, on: Device) -> bool:
    """The kernel for three axes knows no groups."""
    return len(node.shape("W")) == 5 and node.attribute("group", 1) > 1


def max_pool_indices(node: Site, on: Device) -> bool:
    """The provider claims MaxPool with its `Indices` output, and then fails on it."""
    return node.result("Indices") is not None


def column_major(node: Site, on: Device) -> bool:
    """The kernel rejects `storage_order=1`."""
    return bool(node.attribute("storage_order"))


def antialias(node: Site, on: Device) -> bool:
    """The kernel rejects `antialias`."""
    return bool(node.attribute("antialias"))


def nearest_ties(node: Site, on: Device) -> Answer | bool:
    """Shaders divide inexactly. Where a position falls right between two neighbours, or right on
    one, some adapters pick the other."""
    coordinates = node.attribute("coordinate_transformation_mode", "half_pixel")
    if node.attribute("mode", "nearest") != "nearest" or coordinates == "align_corners":
        return False
    shift = 0.0 if coordinates == "asymmetric" or node.signature.since < 11 else 0.5
    is_rounding = node.attribute("nearest_mode", "round").startswith("round")
    tie = 0.5 if is_rounding and node.signature.since >= 11 else 0.0
    scales, answers = array(node.operand("scales")), []
    for at, axis in enumerate(resized_axes(node)):
        old, new = node.length(0, axis), on.facts[node.node.outputs[0]].shape
        if scales is not None and scales.size:
            scale = float(scales[at])
        elif new is not None and new[axis] == old:
            continue
        elif new is not None and isinstance(length := new[axis], int) and isinstance(old, int):
            scale = length / max(old, 1) or 1
        else:
            return Answer.MAYBE
        if math.frexp(scale)[0] != 0.5 and (shift or not scale.is_integer()):
            count = int(old * scale) if isinstance(old, int) else _LONG_AXIS
            places = (np.arange(1, count) + shift) / scale - shift - tie
            is_tied = bool((abs(places - places.round()) < 1e-4).any())
            answers.append(all_of(is_tied, isinstance(old, int) or Answer.MAYBE))
    return any_of(*answers)


def fp16_sums(node: Site, on: Device) -> Answer | bool:
    """The kernel adds in fp16, which overflows although the result is small."""
    if node.dtype() != Type.FLOAT16:
        return False
    return node.node.op_type == "ReduceL2" or differs(node, _terms(node), 1)


def fp16_long_sums(node: Site, on: Device) -> bool:
    """The kernel adds in fp16, so a long sum stops growing."""
    return node.dtype() == Type.FLOAT16 and not node.sizes.at_most(_terms(node), _EXACT_TERMS)


def _terms(node: Site) -> Dim:
    if window := node.attribute("kernel_shape"):
        return dims.product(window)
    return dims.product(node.shape()[axis] for axis in reduced_axes(node))


def fp16_variance(node: Site, on: Device) -> bool:
    """A norm that is spelt out in fp16 overflows from a deviation of 256. The CPU computes it in
    fp32."""
    total = producer(node.node.inputs[0], "Add")
    if node.dtype() != Type.FLOAT16:
        return False
    terms = operands(total or node.node)
    means = filter(None, (producer(term, "ReduceMean", "ReduceSum") for term in terms))
    return any(producer(mean.inputs[0], "Pow", "Mul") for mean in means)


def fp16_squares(node: Site, on: Device) -> bool:
    """In fp16 some adapters square the operand, which overflows from 256."""
    return node.dtype() == Type.FLOAT16


def integer_power(node: Site, on: Device) -> bool:
    """The kernel raises integers in fp32, so large results are off."""
    return node.dtype().is_integer()


def unshifted_exponentials(node: Site, on: Device) -> bool:
    """The kernel does not subtract the largest element, so it overflows from 89, and from 12 in
    fp16. It also rounds integers otherwise."""
    copies = node.attribute("noop_with_empty_axes") and not node.numbers("axes")
    return node.dtype() != Type.UINT32 and not copies


def idle_reduction(node: Site, on: Device) -> bool:
    """Over no axes the kernel copies its input, where it should square it or the like."""
    return not node.numbers("axes") and not reduced_axes(node)


def old_softmax(node: Site, on: Device) -> bool:
    """Before opset 13 a Softmax spans all axes from `axis` on. The kernel does not follow that."""
    return node.signature.since < 13 and softmax_axis(node) < len(node.shape()) - 1


def lowest_row(node: Site, on: Device) -> bool:
    """A row that is masked entirely with fp32's lowest number gives NaNs or zeros."""
    return _is_masked_with_lowest(Ranges(on.facts), node.value("input"), _MASK_DEPTH)


def lowest_bias(node: Site, on: Device) -> bool:
    """A row of `attention_bias` that is all fp32's lowest number gives wrong values."""
    bias = node.operand("attention_bias")
    return bias is not None and _is_masked_with_lowest(Ranges(on.facts), bias, _MASK_DEPTH)


def _is_masked_with_lowest(ranges: Ranges, value: ir.Value, depth: int) -> bool:
    if (bounds := ranges(value)) is not None and bounds[0] > -math.inf:
        return bounds[0] < SOFTMAX_FLOOR
    source = producer(value, *_MASKING) if depth else None
    terms = operands(source) if source else ()
    return any(_is_masked_with_lowest(ranges, each, depth - 1) for each in terms)


def broadcast_scale(node: Site, on: Device) -> Answer:
    """The kernel rejects a scale or a bias that has to be broadcast."""
    size = dims.product(node.shape()[node.axis(-1, len(node.shape())) :])
    return any_of(*(differs(node, dims.product(node.shape(i)), size) for i in node.present()[1:]))


def many_buffers(node: Site, on: Device) -> bool:
    """The kernel binds all its tensors at once, and the standard allows only eight."""
    count = len(node.present()) if node.node.op_type != "Split" else 1
    return on.limits.buffers is not None and count + len(node.node.outputs) > on.limits.buffers


def blocked_vector(node: Site, on: Device) -> bool:
    """A vector that is quantized in blocks is read as if it had a scale for each element."""
    return bool(node.attribute("block_size")) and len(node.shape()) == 1


def two_bits(node: Site, on: Device) -> bool:
    """The kernel takes no 2-bit weights."""
    return node.count("bits", 4) == 2


def quantized_bias(node: Site, on: Device) -> bool:
    """The kernel takes no bias."""
    return node.has("bias")


def inner_ellipsis(node: Site, on: Device) -> bool:
    """The kernel is wrong for an ellipsis that comes after a named axis."""
    return re.search(r"\w *\.", node.attribute("equation")) is not None


def many_images(node: Site, on: Device) -> list[Bound]:
    """The kernel is wrong from 65,536 images."""
    violation = "a Conv has over 65,535 images, which some browsers get wrong; --runtime lifts that"
    return [Bound(node.length(0, 0), 65_535, violation)]


def grouped_vectors(node: Site, on: Device) -> bool:
    """A grouped convolution is wrong where a vector of output channels spans two groups."""
    groups = node.attribute("group", 1)
    if groups == 1:
        return False
    channels = node.fixed("W", 0)
    each = channels // groups
    return bool(each >= 4 and each % math.gcd(channels, 4))


def one_channel_groups(node: Site, on: Device) -> bool:
    """A grouped ConvTranspose is wrong where each group reads several channels and writes one."""
    groups = node.attribute("group", 1)
    if groups == 1 or node.fixed("W", 1) != 1:
        return False
    return node.fixed("W", 0) // groups not in (1, 3)


def rough_transform(node: Site, on: Device) -> Answer:
    """The kernel takes the sine of large angles, which some adapters compute only roughly."""
    return Answer.MAYBE


def vector_operand(node: Site, on: Device) -> bool:
    """The kernel cannot take a vector for an operand."""
    return any(fact and fact.shape and len(fact.shape) == 1 for fact in node.facts)


def joined_casts(node: Site, on: Device) -> bool:
    """The runtime joins a Cast to fp16 with the CPU's Cast to fp32 before it, and then finds no
    kernel."""
    earlier = producer(node.node.inputs[0], "Cast")
    if earlier is None or node.attribute("to") != Type.FLOAT16 or node.dtype() != Type.FLOAT:
        return False
    return on.facts[earlier.inputs[0]].dtype not in _CAST_ON_DEVICE


def enter_arithmetic_faults(hazard: Catalogue) -> None:
    """Both backends have these with the same symptoms and repairs."""
    hazard(*SUMMING, ways=(Way.IN_FP32,), weakness=FP16_STATISTICS)(fp16_sums)
    hazard(*SUMS, ways=(Way.IN_FP32,))(fp16_long_sums)
    hazard("Sqrt", ways=(Way.CHAIN_IN_FP32,), weakness=FP16_STATISTICS)(fp16_variance)
    hazard("ReduceLogSumExp", ways=(Way.FORMULA, Way.ON_CPU))(unshifted_exponentials)
    hazard("Asinh", "Acosh", ways=(Way.IN_FP32,))(fp16_squares)
    hazard("Pow", ways=(Way.ON_CPU,))(integer_power)
    hazard("Softmax", until="1.23", ways=(Way.SHIFTED,))(lowest_row)
    hazard("Cast", until="1.24", error="with code|session", ways=(Way.FORMULA,))(joined_casts)
    hazard(*MAPPING, ways=(Way.ANOTHER_AXIS,))(idle_reduction)
