"""Hazards of attention, the skip norms and the runtime's other own operators."""

import math

from fusions.analysis import dims
from fusions.analysis.dims import Unknowable
from fusions.analysis.fact import Site
from fusions.analysis.operators import GQA, MHA, SKIP_NORMS
from fusions.graph import Type, producer
from fusions.providers.hazard import (
    FP16_STATISTICS,
    Answer,
    Bound,
    Catalogue,
    Device,
    Way,
    any_of,
    equals,
    exceeds,
    fused,
)
from fusions.providers.profiles import common, shared
from fusions.providers.profiles.common import PACKED_ATTENTION, SKIP_LAYER_NORM, SKIP_RMS_NORM

hazard = Catalogue()
_AROUND_OVERRUN = (Way.CPU_ONLY, Way.STOPPED, Way.SPARE_QUERY, Way.RESTATED)
_SPARE_ROW = (0, 0, 0, 0, 1, 0)

hazard(MHA, error="ask", ways=(Way.RESTATED,))(common.key_padding_mask)
hazard(MHA, error="not implemented")(common.packed_qkv)
hazard(MHA)(common.past_without_present)
hazard(MHA, error="OrtValue", costly=True)(common.unwritten_scores)
hazard(MHA, PACKED_ATTENTION, error="attention_bias", ways=(Way.BIAS_ROWS, Way.RESTATED))(
    common.bias_without_rows
)
hazard(MHA, error="empty", rare=True, ways=(Way.PRECOMPUTED,))(common.no_queries)
hazard(*SKIP_NORMS, ways=(Way.IN_FP32,), weakness=FP16_STATISTICS)(common.fp16_skip_epsilon)
hazard(SKIP_LAYER_NORM, rare=True, weakness=FP16_STATISTICS)(common.fp16_skip_centring)
hazard(*SKIP_NORMS, ways=(Way.FULL_OPERANDS,))(common.skip_without_batch)
hazard(MHA, since="1.21", until="1.23", ways=(Way.RAISED_MASK,))(shared.lowest_bias)
hazard(SKIP_RMS_NORM, ways=(Way.FORMULA,))(common.skip_rms_bias)


@hazard(MHA, PACKED_ATTENTION, error="attention_bias", ways=(Way.FULL_BIAS, Way.RESTATED))
def broadcast_bias(node: Site, on: Device) -> Answer | bool:
    """`attention_bias` must span every batch entry and every head."""
    return common.bias_is_shared(node)


@hazard(MHA, error="AddBiasReshape", costly=True, ways=(Way.RESTATED,))
def bias_of_one_token(node: Site, on: Device) -> Answer | bool:
    """The projection bias cannot be added to a single token."""
    lengths = (node.length(name, -2) for name in ("query", "key"))
    return node.has("bias") and any_of(*(equals(node, length, 1) for length in lengths))


@hazard(MHA, PACKED_ATTENTION, since="1.21", until="1.21", costly=True, ways=_AROUND_OVERRUN)
def overrun_scores(node: Site, on: Device) -> Answer | bool:
    """From 33 keys, the kernel writes past the scores, and so spoils the last query's if they fill
    their buffer."""
    if node.has("weights"):
        return exceeds(node, node.length(0, 1), 32)
    spare = producer(node.operand("query"), "Pad")
    if (
        spare
        and (site := on.facts.site(spare, node.node.graph))
        and site.numbers("pads") == _SPARE_ROW
    ):
        return False
    return exceeds(node, common.key_count(node), 32)


@hazard(MHA, PACKED_ATTENTION, ways=(Way.RESTATED,))
def unidirectional(node: Site, on: Device) -> bool:
    """The kernel ignores `unidirectional`."""
    return bool(node.attribute("unidirectional"))


@hazard(MHA, PACKED_ATTENTION, ways=(Way.SCALED_QUERY, Way.RESTATED))
def fractional_scale(node: Site, on: Device) -> bool:
    """The kernel cuts `scale` down to a whole number, and takes 0 to mean the usual one."""
    scale, heads = node.attribute("scale", 0.0), node.count("num_heads")
    if float(scale).is_integer():
        return False
    if node.has("weights"):
        size = dims.divide(node.length("weights", 1), 3 * heads)
    else:
        size = dims.divide(node.length("query", 2), heads)
    if not isinstance(size, int):
        raise Unknowable
    return not math.isclose(scale * math.sqrt(size), 1, rel_tol=1e-6)


@hazard(*SKIP_NORMS, ways=(Way.FORMULA,))
def many_skip_rows(node: Site, on: Device) -> list[Bound]:
    """The kernel is wrong from 65,536 rows."""
    violation = "a skip norm has over 65,535 rows, which JSEP gets wrong; --runtime lifts that"
    return [Bound(dims.product(node.shape()[:-1]), 65_535, violation)]


@hazard(SKIP_LAYER_NORM, error="Beta must be 1D", ways=(Way.ZERO_BETA,))
def skip_bias_without_beta(node: Site, on: Device) -> bool:
    """The kernel takes a bias only after a beta."""
    return node.has("bias") and not node.has("beta")


@hazard(PACKED_ATTENTION, ways=(Way.RESTATED,))
def unequal_widths(node: Site, on: Device) -> bool:
    """The kernel is wrong for values of another width than the queries."""
    return len(set(node.attribute("qkv_hidden_sizes", ()))) > 1


@hazard(PACKED_ATTENTION, error="both past and attention_bias", ways=(Way.RESTATED,))
def packed_with_bias(node: Site, on: Device) -> bool:
    """The kernel rejects `attention_bias`."""
    return node.has("attention_bias")


@hazard(MHA, GQA, error="OrtValue", ways=(Way.EMPTY_PAST, Way.RESTATED))
def present_without_past(node: Site, on: Device) -> bool:
    """Without a past, the kernel does not write the present."""
    return not node.has("past_key") and node.result("present_key") is not None


@hazard(GQA, until="1.20", error="zero-sized", rare=True, costly=True, ways=(Way.FORMULA,))
def empty_past(node: Site, on: Device) -> Answer | bool:
    """The kernel rejects a past of no tokens."""
    return node.has("past_key") and equals(node, node.length("past_key", 2), 0)


@hazard(GQA, until="1.21", costly=True, ways=(Way.FORMULA,))
def first_group_query(node: Site, on: Device) -> bool:
    """The kernel gives wrong values for ordinary inputs: in 1.21, for long prompts."""
    return True


@hazard(GQA, costly=True, ways=(Way.FORMULA,))
def ignored_masks(node: Site, on: Device) -> bool:
    """The kernel ignores `attention_bias`, `head_sink` and `local_window_size`."""
    is_windowed = node.attribute("local_window_size", -1) > 0
    return is_windowed or node.has("attention_bias") or node.has("head_sink")


@hazard(GQA, error="not supported", costly=True, ways=(Way.FORMULA,))
def other_softmax(node: Site, on: Device) -> bool:
    """The kernel rejects `softcap` and `smooth_softmax`."""
    return bool(node.attribute("softcap")) or common.is_smooth(node)


@hazard(GQA, costly=True, ways=(Way.SEPARATE_ROTARY,))
def rotary_inside(node: Site, on: Device) -> Answer | bool:
    """The kernel rejects `rotary_interleaved`, ignores `position_ids`, and before 1.22 knows no
    rotary embedding at all."""
    return bool(node.attribute("do_rotary")) and Answer.MAYBE


@hazard(
    fused("BiasAdd"), fused("BiasSplitGelu"), error="should be", ways=(Way.FORMULA,), costly=True
)
def diffusion_widths(node: Site, on: Device) -> bool:
    """The kernel takes only the three widths of Stable Diffusion."""
    widths = (320, 640, 1280) if node.node.op_type == "BiasAdd" else (2560, 5120, 10240)
    return node.fixed(0, -1) not in widths


_N_BITS = fused("MatMulNBits")
hazard(_N_BITS, until="1.24", error="with code|supported")(shared.two_bits)
hazard(_N_BITS, error="requires 3 or 4 inputs", costly=True, ways=(Way.SEPARATE_BIAS,))(
    shared.quantized_bias
)


@hazard(_N_BITS, costly=True, ways=(Way.SMALLER_BLOCKS,))
def large_blocks(node: Site, on: Device) -> bool:
    """The kernel is wrong for blocks of more than 32 weights."""
    return node.count("block_size") > 32


@hazard(_N_BITS, costly=True, ways=(Way.WHOLE_BLOCKS,))
def partial_block(node: Site, on: Device) -> bool:
    """The kernel reads past the end of a row whose last block is not full."""
    return node.count("K") % node.count("block_size") != 0


@hazard(_N_BITS, error="quantization is supported", costly=True)
def eight_bits(node: Site, on: Device) -> bool:
    """The kernel takes no 8-bit weights."""
    return node.count("bits", 4) == 8


@hazard(_N_BITS, error="cannot convert shape", ways=(Way.MORE_COLUMNS,))
def ragged_zero_points(node: Site, on: Device) -> bool:
    """The kernel takes zero points only in a shape that divides into words."""
    if not node.has("zero_points"):
        return False
    word = 4
    for axis in reversed(range(len(node.shape("zero_points")))):
        length = node.fixed("zero_points", axis)
        if length % word == 0 or word % length:
            return length % word != 0
        word //= length
    return False


@hazard(fused("GatherBlockQuantized"), costly=True, ways=(Way.AS_BYTES,))
def quantized_gather(node: Site, on: Device) -> Answer | bool:
    """The kernel is wrong for most tables, and does not compile for unsigned ones without zero
    points."""
    return node.dtype() in (Type.INT4, Type.UINT4) and Answer.MAYBE
