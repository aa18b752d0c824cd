"""Hazards of the attention kernels."""

from fusions.analysis.dims import Dim, Unknowable
from fusions.analysis.fact import Site
from fusions.analysis.operators import GQA, MHA
from fusions.analysis.shapes import group_head_size
from fusions.graph import kind
from fusions.providers.hazard import (
    Answer,
    Bound,
    Catalogue,
    Device,
    Way,
    all_of,
    answer,
    equals,
    exceeds,
    fits_binding,
)
from fusions.providers.profiles import common, shared
from fusions.providers.profiles.common import PACKED_ATTENTION

hazard = Catalogue()
_AROUND_FLASH: tuple[Way, ...] = (Way.CPU_ONLY, Way.SCORES_OUTPUT, Way.WIDER_VALUES, Way.IDLE_SINK)
_AROUND_FLASH += (Way.RESTATED, Way.FORMULA)

hazard(MHA, error="key_padding_mask", ways=(Way.RESTATED,))(common.key_padding_mask)
hazard(MHA, error="Packed")(common.packed_qkv)
hazard(MHA, error="same shape", ways=(Way.JOINED_HEADS,))(common.unequal_split_heads)
hazard(MHA)(common.past_without_present)
hazard(GQA, error="multiple of", rare=True)(common.odd_group_heads)
hazard(GQA, error="batch_size must be 1", rare=True)(common.continued_batch)
hazard(MHA, until="1.23", error="with code", costly=True)(common.unwritten_scores)
hazard(MHA, PACKED_ATTENTION, error="attention_bias", ways=(Way.BIAS_ROWS, Way.RESTATED))(
    common.bias_without_rows
)
hazard(MHA, GQA, error="dispatch", rare=True, ways=(Way.PRECOMPUTED,))(common.no_queries)
hazard(MHA, until="1.23", ways=(Way.RAISED_MASK,))(shared.lowest_bias)


def has_odd_heads(node: Site) -> bool:
    width = node.length(0, -1)
    if not isinstance(width, int):
        raise Unknowable
    return width % (4 * node.count("num_heads")) != 0


def result_width(node: Site) -> Dim:
    values = node.shape("value")
    return values[1] * values[3] if len(values) == 4 else node.length("value", 2)


def _takes_flash(node: Site) -> Answer | bool:
    if node.node.op_type != "MultiHeadAttention":
        return not common.is_smooth(node)
    if node.result("qk") or not node.has("value") or has_odd_heads(node):
        return False
    return equals(node, result_width(node), node.length("query", 2))


@hazard(MHA, GQA, PACKED_ATTENTION, since="1.29", ways=_AROUND_FLASH, weakness="flash")
def flash_long_query(node: Site, on: Device) -> Answer:
    """From 32 query tokens up, the flash kernel gives wrong values on adapters other than
    NVIDIA's and Apple's."""
    return all_of(on.adapter == "any" and _takes_flash(node), exceeds(node, node.length(0, 1), 31))


@hazard(MHA, GQA, PACKED_ATTENTION, until="1.28", ways=_AROUND_FLASH, weakness="flash")
def flash_any_query(node: Site, on: Device) -> Answer:
    """From 2 query tokens up, the flash kernel gives wrong values on some adapters, NVIDIA's
    among them."""
    return all_of(on.adapter != "apple" and _takes_flash(node), exceeds(node, node.length(0, 1), 1))


@hazard(
    MHA, GQA, PACKED_ATTENTION, since="1.24", until="1.28", ways=_AROUND_FLASH, weakness="flash"
)
def flash_ragged_heads(node: Site, on: Device) -> Answer:
    """For one query token, the flash kernel is wrong unless the head size is a multiple of 32."""
    one = all_of(_takes_flash(node), equals(node, node.length(0, 1), 1))
    return one and all_of(one, _head_size(node) % 32 != 0)


def _head_size(node: Site) -> int:
    if kind(node.node) == GQA:
        return group_head_size(node)
    width = node.fixed("weights", 1) // 3 if node.has("weights") else node.fixed(0, -1)
    return width // node.count("num_heads")


@hazard(MHA, PACKED_ATTENTION, until="1.23", ways=(Way.FULL_BIAS, Way.RESTATED))
def shared_bias(node: Site, on: Device) -> Answer | bool:
    """An `attention_bias` is read as if it spanned every batch entry and every head."""
    return common.bias_is_shared(node)


@hazard("Softmax", MHA, GQA, ways=(Way.CPU_ONLY,))
def oversized_scores(node: Site, on: Device) -> list[Bound]:
    """Scores that the adapter cannot bind whole give wrong values."""
    if node.node.op_type == "Softmax":
        return fits_binding(node, on, "the input of a Softmax is", *node.shape())
    if kind(node.node) == GQA and not common.is_smooth(node):
        return []  # The flash kernel keeps no scores.
    batch, queries, _ = node.shape("query", 3)
    heads = node.count("num_heads")
    return fits_binding(
        node, on, "attention scores are", batch, heads, queries, common.key_count(node)
    )


@hazard(MHA, ways=(Way.CPU_ONLY,))
def oversized_attention(node: Site, on: Device) -> list[Bound]:
    """Queries, keys or values that the adapter cannot bind whole give wrong values."""
    batch, queries, width = node.shape("query", 3)
    widest = node.sizes.maximum(width, result_width(node))
    what = "the queries, keys or values of an attention are"
    return [
        b
        for n in (queries, common.key_count(node))
        for b in fits_binding(node, on, what, batch, n, widest)
    ]


@hazard(MHA, GQA, ways=(Way.EMPTY_PAST, Way.RESTATED))
def present_without_past(node: Site, on: Device) -> Answer | bool:
    """Without a past, only the flash kernel writes the present rightly."""
    if node.has("past_key") or node.result("present_key") is None:
        return False
    return Answer(Answer.YES - answer(_takes_flash(node)))


@hazard(PACKED_ATTENTION, error="crashed|must not be empty", ways=(Way.RESTATED,))
def attention_without_bias(node: Site, on: Device) -> bool:
    """The kernel crashes without a projection bias."""
    return not node.has("bias")


@hazard(GQA, ways=(Way.FORMULA,))
def softcap(node: Site, on: Device) -> bool:
    """The kernel ignores `softcap`."""
    return bool(node.attribute("softcap"))


@hazard(GQA, ways=(Way.SEPARATE_ROTARY,))
def position_ids(node: Site, on: Device) -> bool:
    """The kernel ignores `position_ids`, and counts from the length of the past."""
    return node.has("position_ids")


@hazard(GQA, until="1.23", ways=(Way.SEPARATE_ROTARY,))
def interleaved_rotary(node: Site, on: Device) -> bool:
    """The kernel ignores `rotary_interleaved`."""
    return bool(node.attribute("do_rotary") and node.attribute("rotary_interleaved"))


@hazard(GQA, until="1.23", ways=(Way.EMPTY_PAST,))
def token_without_past(node: Site, on: Device) -> Answer | bool:
    """Without a past, the kernel is wrong for one token."""
    return not node.has("past_key") and equals(node, node.length(0, 1), 1)


@hazard(GQA, until="1.23", ways=(Way.FORMULA,))
def ignored_bias(node: Site, on: Device) -> bool:
    """The kernel ignores `attention_bias`."""
    return node.has("attention_bias")
