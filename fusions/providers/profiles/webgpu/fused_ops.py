"""Hazards of the skip norms, and of the runtime's other own operators but attention."""

from typing import Any

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.analysis.operators import SKIP_NORMS
from fusions.graph import Type, kind, producer, sole_reader, walk
from fusions.providers.hazard import (
    EMPTY,
    FP16_STATISTICS,
    Answer,
    Bound,
    Catalogue,
    Device,
    Verdict,
    Way,
    all_of,
    differs,
    equals,
    fits_binding,
    fused,
    has_elements,
)
from fusions.providers.profiles import common, shared
from fusions.providers.profiles.common import SKIP_LAYER_NORM, SKIP_RMS_NORM

hazard = Catalogue()

hazard(*SKIP_NORMS, ways=(Way.IN_FP32,), weakness=FP16_STATISTICS)(common.fp16_skip_epsilon)
hazard(SKIP_LAYER_NORM, rare=True, weakness=FP16_STATISTICS)(common.fp16_skip_centring)
hazard(*SKIP_NORMS, until="1.24", ways=(Way.FULL_OPERANDS,))(common.skip_without_batch)
hazard(SKIP_RMS_NORM, until="1.26", ways=(Way.FORMULA,))(common.skip_rms_bias)
hazard(fused("GatherBlockQuantized"), error="same shape", ways=(Way.WHOLE_BLOCKS,))(
    common.odd_zero_points
)
hazard(
    fused("MatMulNBits"), until="1.23", error="with code", costly=True, ways=(Way.SEPARATE_BIAS,)
)(shared.quantized_bias)
hazard(fused("MatMulNBits"), until="1.23", error="with code|supported")(shared.two_bits)


@hazard(*SKIP_NORMS)
def oversized_tensor(node: Site, on: Device) -> list[Bound]:
    """A tensor that the adapter cannot bind whole gives wrong values."""
    return fits_binding(node, on, "the input of a skip norm is", *node.shape())


_NARROW_NORMS: dict[str, Any] = {"since": "1.24", "until": "1.30", "weakness": FP16_STATISTICS}
hazard(*shared.LAYER_NORMS, name="fp16-norm-epsilon", ways=(Way.IN_FP32,), **_NARROW_NORMS)(
    common.fp16_skip_epsilon
)
hazard("LayerNormalization", name="fp16-norm-centring", rare=True, **_NARROW_NORMS)(
    common.fp16_skip_centring
)


def _is_fused_on_load(node: Site, on: Device) -> bool:
    total = node.operand("X")
    add = producer(total, "Add")
    if total is None or add is None or sole_reader(total) not in (None, node.node):
        return False
    shapes = [on.facts[each].shape for each in add.inputs]
    return len(list(total.uses())) <= 2 and all(s is None or len(s) == 3 for s in shapes)


@hazard("LayerNormalization", since="1.30", ways=(Way.VIEW_BETWEEN,), on_load=True)
def oversized_skip_on_load(node: Site, on: Device) -> Verdict:
    """The runtime fuses it with the Add before it, into a kernel that gives wrong values for a
    tensor that the adapter cannot bind whole."""
    return _is_fused_on_load(node, on) and oversized_tensor(node, on)


@hazard("LayerNormalization", since="1.30", ways=(Way.VIEW_BETWEEN,), weakness=FP16_STATISTICS)
def fp16_skip_on_load(node: Site, on: Device) -> Verdict:
    """The runtime fuses it with the Add before it, into a kernel whose inverse deviation
    overflows in fp16 at this epsilon."""
    return _is_fused_on_load(node, on) and common.fp16_skip_epsilon(node, on)


@hazard(
    "LayerNormalization",
    since="1.30",
    ways=(Way.VIEW_BETWEEN,),
    rare=True,
    weakness=FP16_STATISTICS,
)
def fp16_centring_on_load(node: Site, on: Device) -> Verdict:
    """The runtime fuses it with the Add before it, into a kernel that subtracts the mean in
    fp16."""
    return _is_fused_on_load(node, on) and common.fp16_skip_centring(node, on)


@hazard(*SKIP_NORMS, ways=(Way.FULL_OPERANDS,))
def skip_without_rows(node: Site, on: Device) -> Answer:
    """A skip that is broadcast along the sequence gives wrong values."""
    rows, wanted = node.length("skip", -2), node.length("input", -2)
    is_spread = node.sizes.broadcast(rows, wanted) == rows
    return all_of(not is_spread, equals(node, rows, 1), differs(node, rows, wanted))


@hazard(*SKIP_NORMS, error="OrtValue")
def skip_statistics(node: Site, on: Device) -> bool:
    """The kernel cannot give the mean and the inverse deviation."""
    return bool(node.result("mean") or node.result("inv_std_var"))


@hazard(fused("FusedConv"), ways=(Way.FORMULA,))
def fused_conv_addend(node: Site, on: Device) -> bool:
    """The kernel ignores the addend `Z`."""
    return node.has("Z")


@hazard(fused("MatMulNBits"), error="group_idx")
def group_index(node: Site, on: Device) -> bool:
    """The kernel rejects `g_idx`."""
    return node.has("g_idx")


@hazard(fused("MatMulNBits"), ways=(Way.WHOLE_BLOCKS,))
def short_rows(node: Site, on: Device) -> bool:
    """The kernel reads past the end of a row that is shorter than one block."""
    return node.count("K") < node.count("block_size")


@hazard(fused("MatMulNBits"), error="component", ways=(Way.WHOLE_BLOCKS,))
def short_two_bit_rows(node: Site, on: Device) -> bool:
    """The kernel rejects 2-bit rows that do not fill one word."""
    return node.count("bits", 4) == 2 and node.count("K") < 16


@hazard(fused("QMoE"), until="1.30")
def early_experts(node: Site, on: Device) -> Answer:
    """The kernel gives wrong values for some ordinary inputs."""
    return Answer.MAYBE


@hazard(fused("QMoE"))
def eight_bit_experts(node: Site, on: Device) -> Answer | bool:
    """With 8-bit weights, the kernel is wrong for an expert that gets several tokens."""
    tokens = dims.product(node.shape()[:-1])
    return node.count("expert_weight_bits", 4) == 8 and differs(node, tokens, 1)


@hazard(fused("QuickGelu"), until="1.26", error="ShaderModule", ways=(Way.FORMULA,))
def fp16_quick_gelu(node: Site, on: Device) -> bool:
    """The shader does not compile in fp16."""
    return node.dtype() == Type.FLOAT16


@hazard(fused("BiasSplitGelu"), error="component|raw_hash_map", ways=(Way.FORMULA,))
def split_gelu_form(node: Site, on: Device) -> bool:
    """The kernel needs halves whose width is a multiple of 4, and does not compile in fp16."""
    return node.dtype() == Type.FLOAT16 or node.fixed(0, -1) % 8 != 0


@hazard(fused("BiasAdd"), fused("BiasSplitGelu"), ways=(Way.FORMULA,))
def stale_shader(node: Site, on: Device) -> bool:
    """The kernel reuses the first shader that it compiled, whatever the type and the width of its
    vectors."""
    alike = (each for each in walk(on.facts.model.graph) if kind(each) == kind(node.node))
    types = {on.facts[value].dtype for each in alike for value in each.inputs}
    return node.fixed(0, -1) % 4 != 0 or not types <= {node.dtype()}


@hazard(fused("BiasAdd"), error="dispatch", rare=True, ways=(Way.FORMULA,), weakness=EMPTY)
def empty_bias_add(node: Site, on: Device) -> list[Bound]:
    """The kernel fails on a tensor without elements."""
    return has_elements(node, "a BiasAdd has no elements", *node.shape())


@hazard(fused("LinearAttention"), ways=(Way.FULL_OPERANDS,))
def shared_beta(node: Site, on: Device) -> Answer | bool:
    """A `beta` that the heads share is read as if each had its own."""
    return node.has("beta") and differs(node, node.length("beta", -1), node.count("kv_num_heads"))


@hazard(fused("LinearAttention"), until="1.28")
def grouped_linear_heads(node: Site, on: Device) -> bool:
    """With more query heads than key heads, the result has too few columns."""
    return node.count("q_num_heads") > node.count("kv_num_heads")


@hazard(fused("MatMulNBitsQkv"), error="storage buffers")
def fused_projection_buffers(node: Site, on: Device) -> Answer | bool:
    """For one token the kernel binds eleven tensors, and the standard allows only eight."""
    is_narrow = on.limits.buffers is not None and on.limits.buffers < 11
    return is_narrow and equals(node, dims.product(node.shape()[:-1]), 1)
