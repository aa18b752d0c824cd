"""Hazards of standard operators, other than those that slide a window.

Where a shader does not compile, this backend only logs that, and gives zeros.
"""

from fusions.analysis import dims
from fusions.analysis.axes import softmax_axis
from fusions.analysis.fact import Site, paired
from fusions.analysis.operators import REDUCTIONS
from fusions.graph import Type
from fusions.providers.hazard import (
    APPROXIMATION,
    EMPTY,
    Answer,
    Catalogue,
    Device,
    Way,
    any_of,
    differs,
    exceeds,
)
from fusions.providers.profiles import shared

hazard = Catalogue()

shared.enter_arithmetic_faults(hazard)
hazard("Softmax", ways=(Way.FLATTENED,))(shared.old_softmax)
hazard(*shared.LAYER_NORMS, error="must match", rare=True, ways=(Way.FULL_OPERANDS,))(
    shared.broadcast_scale
)
hazard("Split", "Concat", "Einsum", ways=(Way.IN_STAGES, Way.ON_CPU))(shared.many_buffers)
hazard("Einsum", ways=(Way.ON_CPU,))(shared.inner_ellipsis)
hazard("DequantizeLinear", ways=(Way.ANOTHER_AXIS,))(shared.blocked_vector)
hazard("DFT", since="1.29", rare=True, costly=True)(shared.rough_transform)
hazard("MatMul", error="MatMul", rare=True, ways=(Way.ANOTHER_AXIS,))(shared.vector_operand)


@hazard("Slice", ways=(Way.GATHERED,))
def slice_backwards(node: Site, on: Device) -> bool:
    """A slice backwards always starts from the last element, and never reaches the first."""
    return min(node.numbers("steps") or [1]) < 0


@hazard("Slice", ways=(Way.SPELT_OUT,))
def slice_axes_out_of_order(node: Site, on: Device) -> bool:
    """The kernel takes a list of axes to be in order."""
    if not node.has("axes") and not node.attribute("axes"):
        return False
    if node.has("axes") and node.shape("axes") == (1,):
        return False
    axes = node.axes(len(node.shape())) or []
    return axes != sorted(axes)


@hazard("Slice", ways=(Way.SPELT_OUT,))
def distant_end(node: Site, on: Device) -> bool:
    """Before opset 10, the kernel cuts `starts` and `ends` down to 32 bits."""
    return any(abs(n) >= 2**31 for name in ("starts", "ends") for n in node.attribute(name, ()))


@hazard("Slice", error="negative values", ways=(Way.PRECOMPUTED,))
def end_before_start(node: Site, on: Device) -> bool:
    """The kernel rejects a range that ends before it starts, where it should give no elements."""
    shape = on.facts[node.node.outputs[0]].shape
    if 0 not in (shape or ()) or min(node.numbers("steps") or [1]) < 0:
        return False
    starts, ends = node.numbers("starts") or (), node.numbers("ends") or ()
    axes = node.axes(len(node.shape())) or range(len(starts))
    spans = (slice(a, b).indices(node.fixed(0, at)) for at, a, b in paired(axes, starts, ends))
    return any(end < start for start, end, _ in spans)


@hazard("Slice", error="same number of elements", ways=(Way.SPELT_OUT,))
def implied_axes(node: Site, on: Device) -> bool:
    """Without `axes`, the kernel wants a start for every axis."""
    if node.has("axes") or node.attribute("axes"):
        return False
    count = node.fixed("starts", 0) if node.has("starts") else len(node.attribute("starts"))
    return count < len(node.shape())


@hazard("Slice", error="must be an array", ways=(Way.SPELT_OUT,))
def steps_without_axes(node: Site, on: Device) -> bool:
    """The kernel takes `steps` only after `axes`."""
    return node.has("steps") and not node.has("axes")


@hazard("Split", ways=(Way.SPELT_OUT,))
def split_without_sizes(node: Site, on: Device) -> bool:
    """The kernel splits wrongly along an axis that is not fixed, or that is counted from the
    end, unless the sizes are given."""
    if node.has("split") or node.attribute("split"):
        return False
    axis = node.attribute("axis", 0)
    return axis < 0 or not isinstance(node.length(0, axis), int)


@hazard("Pad", ways=(Way.GATHERED,))
def negative_pads(node: Site, on: Device) -> bool:
    """Before opset 11, the kernel takes negative padding for none."""
    return any(each < 0 for each in node.attribute("pads", ()))


@hazard("Pad", ways=(Way.GATHERED,))
def wrap_mode(node: Site, on: Device) -> bool:
    """The shader for the mode `wrap` does not compile."""
    return bool(node.attribute("mode") == "wrap")


@hazard("Pad", ways=(Way.SPELT_OUT,))
def padded_axes(node: Site, on: Device) -> bool:
    """The kernel misreads `axes`."""
    return node.has("axes")


@hazard("Gelu", ways=(Way.FORMULA,), weakness=APPROXIMATION)
def approximate(node: Site, on: Device) -> bool:
    """The kernel ignores `approximate`, which changes a result by up to 0.0005."""
    return bool(node.attribute("approximate") == "tanh")


@hazard("ScatterND", until="1.22", costly=True, ways=(Way.ON_CPU,))
def scattered_slices(node: Site, on: Device) -> Answer:
    """The kernel misplaces some slices."""
    return Answer.MAYBE


@hazard("ArgMax", "ArgMin", ways=(Way.ANOTHER_AXIS,))
def place_in_vector(node: Site, on: Device) -> bool:
    """The shader does not compile for a vector."""
    return len(node.shape()) == 1


@hazard("ReduceMin", ways=(Way.ON_CPU,))
def least_of_vector(node: Site, on: Device) -> Answer | bool:
    """For a vector the shader does not compile with `noop_with_empty_axes`, nor from 1,025 elements
    if an attribute counts the axis from the end."""
    if node.attribute("noop_with_empty_axes"):
        return len(node.shape()) == 1
    is_counted_back = tuple(node.attribute("axes", ())) == (-1,)
    return is_counted_back and len(node.shape()) == 1 and exceeds(node, node.length(0, 0), 1024)


@hazard("Clip", ways=(Way.IN_FP32,))
def fp16_bounds(node: Site, on: Device) -> bool:
    """Before opset 11, the kernel misreads the bounds in fp16."""
    return node.signature.since < 11 and node.dtype() == Type.FLOAT16


@hazard("MatMul", until="1.20", costly=True, ways=(Way.FULL_OPERANDS,))
def stale_broadcast(node: Site, on: Device) -> Answer:
    """The kernel reuses the shader of an earlier product that broadcast along other axes, or along
    none."""
    leads = (reversed(node.shape(name)[:-2]) for name in "AB")
    return any_of(*(differs(node, a, b) for a, b in zip(*leads)))


@hazard("CumSum", ways=(Way.ON_CPU,), costly=True)
def reverse_sum(node: Site, on: Device) -> bool:
    """The shader for `reverse` does not compile."""
    return bool(node.attribute("reverse"))


@hazard("Pow", ways=(Way.ONE_TYPE, Way.ON_CPU))
def mixed_power(node: Site, on: Device) -> bool:
    """The shader does not compile unless the base and the exponent have one type."""
    return node.dtype(0) != node.dtype(1)


@hazard("GatherElements", "GatherND", "ScatterND", costly=True, ways=(Way.ON_CPU,))
def gather_rank(node: Site, on: Device) -> bool:
    """The shader does not compile for more than four axes."""
    return len(node.shape()) > 4


@hazard("Einsum", ways=(Way.SPELT_OUT, Way.ON_CPU))
def implied_output(node: Site, on: Device) -> bool:
    """The kernel takes an empty output for an omitted one, and does not sort an omitted one."""
    inputs, arrow, output = node.attribute("equation").replace(" ", "").partition("->")
    once = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
    return not output and bool(once if arrow else once != sorted(once))


@hazard("Einsum", ways=(Way.ON_CPU,))
def summed_axes(node: Site, on: Device) -> bool:
    """The kernel multiplies by an operand once for each letter of it that is summed over."""
    inputs, arrow, output = node.attribute("equation").replace(" ", "").partition("->")
    letters = set(filter(str.isalpha, inputs))
    summed = letters - set(output) if arrow else {x for x in letters if inputs.count(x) > 1}
    return bool(summed) and any(len(summed & set(term)) != 1 for term in inputs.split(","))


@hazard("Gemm", ways=(Way.IN_FP32,))
def fp16_alpha(node: Site, on: Device) -> bool:
    """In fp16 the shader does not compile unless `alpha` is 1."""
    return node.attribute("alpha", 1) != 1 and node.dtype() == Type.FLOAT16


@hazard("GridSample", until="1.21", costly=True)
def sampling_outside(node: Site, on: Device) -> bool:
    """Outside the image the kernel does not give zeros."""
    return bool(node.attribute("padding_mode", "zeros") == "zeros")


@hazard("GridSample", ways=(Way.IN_FP32,))
def fp16_sampling(node: Site, on: Device) -> bool:
    """The shader does not compile in fp16."""
    return node.dtype() == Type.FLOAT16


@hazard("DequantizeLinear", costly=True, ways=(Way.FORMULA,))
def unsigned_zero_point(node: Site, on: Device) -> bool:
    """The kernel subtracts an unsigned zero point without a sign."""
    return node.dtype() == Type.UINT8 and node.has("x_zero_point")


@hazard("DequantizeLinear", costly=True, ways=(Way.FORMULA,))
def bytes_with_one_scale(node: Site, on: Device) -> Answer | bool:
    """With one scale, the kernel reads the wrong bytes if their number is a multiple of 4."""
    if node.dtype().bitwidth != 8 or dims.product(node.shape(1)) != 1:
        return False
    count = dims.product(node.shape())
    return count > 4 and count % 4 == 0 if isinstance(count, int) else Answer.MAYBE


@hazard("DequantizeLinear", error="axis", ways=(Way.SPELT_OUT,))
def blocks_on_negative_axis(node: Site, on: Device) -> bool:
    """The kernel rejects blocks along an axis that is counted from the end."""
    return bool(node.attribute("block_size")) and node.attribute("axis", 1) < 0


@hazard(
    *(*REDUCTIONS, "Gemm", "GatherND", "InstanceNormalization", "Pad"),
    error="failed",
    rare=True,
    costly=True,
    ways=shared.AROUND_EMPTY,
    weakness=EMPTY,
)
def empty_input(node: Site, on: Device) -> Answer:
    """The kernel fails on a tensor without elements."""
    return shared.is_empty(node, node.shape())


@hazard("Softmax", error="failed", rare=True, costly=True, ways=shared.AROUND_EMPTY, weakness=EMPTY)
def empty_softmax(node: Site, on: Device) -> Answer | bool:
    """The kernel fails on an empty tensor, unless the rows lie along the last axis."""
    return softmax_axis(node) < len(node.shape()) - 1 and shared.is_empty(node, node.shape())


@hazard("LayerNormalization", error="zero-sized", ways=(Way.SPELT_OUT,))
def deviation_without_mean(node: Site, on: Device) -> bool:
    """The kernel gives the inverse deviation only together with the mean."""
    return node.result("InvStdDev") is not None and node.result("Mean") is None
