"""What several providers have in common, since their kernels share an origin."""

import math

import onnx_ir as ir

from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.analysis.operators import GQA, REDUCTIONS, SKIP_NORMS
from fusions.analysis.ranges import Ranges
from fusions.analysis.shapes import group_head_size
from fusions.graph import FP16_MAX, Type, kind, operand, result
from fusions.providers.hazard import (
    Answer,
    Bound,
    Device,
    Limits,
    all_of,
    any_of,
    differs,
    equals,
    exceeds,
    fused,
    has_elements,
)
from fusions.providers.profile import Costs
from fusions.providers.releases import Span

PACKED_ATTENTION = fused("Attention")
SKIP_LAYER_NORM, SKIP_RMS_NORM = SKIP_NORMS

HOST_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Squeeze", "Unsqueeze", "Split", "Tile"), (1,)),
    **dict.fromkeys(("CumSum", "TopK", "Trilu", *REDUCTIONS), (1,)),
    "Clip": (1, 2),
    "DFT": (1, 2),
    "Pad": (1, 2, 3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Range": (0, 1, 2),
    "If": (0,),
    "Loop": (0, 1),
    "ConstantOfShape": (0,),
    GQA: (6,),
}
HOST_OUTPUTS = frozenset({"Shape", "Size"})

WEB_LIMITS = Limits(binding_bytes=128 << 20, buffers=8, longest_axis=2**28)
"""The least that the WebGPU standard allows a device."""
WEB_COSTS = Costs(upload=2, readback=3, long_attention=384 * 384)
UNSHARED_CONSTANTS = Span("1.23", "1.23"), {"unshared_bytes": 128}


def web_veto(node: ir.Node) -> str | None:
    if kind(node) == PACKED_ATTENTION:
        _, _, _, mask, past, _, past_length = (operand(node, index) for index in range(7))
        if mask is not None:
            return "it has a mask_index"
        if past is not None or past_length is not None or result(node, 1):
            return "it has a past or a present"
    return None


def packed_qkv(node: Site, on: Device) -> bool:
    """The kernel rejects packed QKV and packed KV."""
    return not node.has("value")


def key_padding_mask(node: Site, on: Device) -> bool:
    """The kernel rejects `key_padding_mask`."""
    return node.has("key_padding_mask")


def unequal_split_heads(node: Site, on: Device) -> Answer | bool:
    """Keys and values that come with their heads split must have one head size."""
    if not node.has("value") or len(node.shape("key")) != 4:
        return False
    return differs(node, node.length("key", 3), node.length("value", 3))


def past_without_present(node: Site, on: Device) -> bool:
    """A past is ignored unless the present outputs are declared."""
    return node.has("past_key") and not (
        node.result("present_key") and node.result("present_value")
    )


def key_count(node: Site) -> Dim:
    if kind(node.node) == GQA:
        total = node.fact("total_sequence_length")
        return total.items[0] if total and total.items else node.length("query", 1) + _cached(node)
    return node.length("key", -2) + _cached(node)


def _cached(node: Site) -> Dim:
    return node.length("past_key", 2) if node.has("past_key") else 0


def bias_without_rows(node: Site, on: Device) -> Answer | bool:
    """`attention_bias` must have a row for each query."""
    return node.has("attention_bias") and _is_broadcast(
        node, "attention_bias", 2, node.length(0, 1)
    )


def bias_is_shared(node: Site) -> Answer | bool:
    """Return whether an attention bias may serve several batch entries or heads."""
    return node.has("attention_bias") and any_of(
        _is_broadcast(node, "attention_bias", 0, node.length(0, 0)),
        _is_broadcast(node, "attention_bias", 1, node.count("num_heads")),
    )


def _is_broadcast(node: Site, name: str, axis: int, full: Dim) -> Answer:
    length = node.length(name, axis)
    return all_of(equals(node, length, 1), differs(node, length, full))


def skip_without_batch(node: Site, on: Device) -> Answer | bool:
    """The kernel is wrong for a skip that is shared by the batch."""
    source, skip = node.shape("input"), node.shape("skip")
    rows = skip[0] if len(skip) == 3 else 1
    return len(source) == 3 and all_of(equals(node, rows, 1), differs(node, rows, source[0]))


def skip_rms_bias(node: Site, on: Device) -> bool:
    """The kernel takes the bias for a beta, which it does not use."""
    return node.has("bias")


def odd_zero_points(node: Site, on: Device) -> bool:
    """The kernel cannot take packed zero points whose rows end within a byte."""
    if node.dtype() != Type.UINT8 or not node.has("zero_points"):
        return False
    return node.fixed("scales", -1) * node.count("bits", 4) % 8 != 0


def fp16_skip_epsilon(node: Site, on: Device) -> bool:
    """In fp16 the inverse deviation overflows for an almost constant row, unless epsilon is at
    least 2.4e-10."""
    default = 1e-12 if node.node.op_type.startswith("Skip") else 1e-5
    tiny = node.attribute("epsilon", default) * FP16_MAX**2 < 1.01
    return tiny and node.dtype() == Type.FLOAT16


def fp16_skip_centring(node: Site, on: Device) -> Answer:
    """The kernel subtracts the mean in fp16, which overflows for some rows with numbers beyond
    32,752."""
    if node.dtype() != Type.FLOAT16:
        return Answer.NO
    ranges = Ranges(on.facts)
    terms = filter(None, map(node.operand, ("X", "input", "skip", "bias")))
    reach = sum(max(map(abs, ranges(term) or (math.inf,))) for term in terms)
    return Answer.NO if reach <= FP16_MAX / 2 else Answer.MAYBE


def odd_group_heads(node: Site, on: Device) -> bool:
    """The kernel takes heads whose size is a multiple of 8. To turn them it needs a multiple of 16,
    both of that size and of the part that is turned."""
    size = group_head_size(node)
    if not node.attribute("do_rotary"):
        return size % 8 != 0
    return size % 16 != 0 or node.fixed("cos_cache", 1) % 8 != 0


def continued_batch(node: Site, on: Device) -> Answer | bool:
    """The kernel rejects a batch of several new tokens on top of a cache."""
    return node.has("past_key") and all_of(
        *(exceeds(node, node.length("query", axis), 1) for axis in (0, 1)),
        exceeds(node, node.length("past_key", 2), 0),
    )


def is_smooth(node: Site) -> bool:
    return bool(node.attribute("smooth_softmax") == 1)


def early_wrap(node: Site, on: Device) -> Answer | bool:
    """The kernel wraps round only once, and is wrong for padding that is longer than its axis."""
    if node.attribute("mode") != "wrap":
        return False
    axes = node.axes(len(node.shape())) or range(len(node.shape()))
    ends = zip([*axes, *axes], node.numbers("pads") or ())
    return any_of(*(exceeds(node, extra, node.length(0, axis)) for axis, extra in ends))


def counted_overhang(node: Site, on: Device) -> bool:
    """With `count_include_pad`, the kernel also counts what `ceil_mode` adds to a window."""
    return node.flag("ceil_mode") and node.flag("count_include_pad")


def no_queries(node: Site, on: Device) -> list[Bound]:
    """The kernel fails on an empty batch, and on no tokens."""
    violation = "an attention has no tokens; --skip AttentionFusion lifts that"
    return has_elements(node, violation, node.length(0, 0), node.length(0, 1))


def unwritten_scores(node: Site, on: Device) -> bool:
    """The kernel does not write the output `qk`, so whatever reads it fails. In a result,
    something always does."""
    return node.result("qk") is not None
