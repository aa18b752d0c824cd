"""The CPU provider, which is `wasm` in a browser."""

from fusions.analysis.fact import Site
from fusions.analysis.operators import GQA, MHA
from fusions.analysis.windows import pads_itself, starts_inside, windows
from fusions.graph import Type
from fusions.providers import names
from fusions.providers.hazard import (
    Answer,
    Catalogue,
    Device,
    Way,
    all_of,
    differs,
    equals,
    exceeds,
    fused,
)
from fusions.providers.profile import Profile
from fusions.providers.profiles import common
from fusions.providers.profiles.common import PACKED_ATTENTION

hazard = Catalogue()

hazard(MHA, error="Packed")(common.packed_qkv)
hazard(MHA, error="same shape", ways=(Way.JOINED_HEADS,))(common.unequal_split_heads)
hazard(MHA)(common.past_without_present)
hazard(GQA, error="multiple of", rare=True)(common.odd_group_heads)
hazard(GQA, error="batch_size must be 1", rare=True)(common.continued_batch)
hazard(MHA, PACKED_ATTENTION, error="attention_bias", ways=(Way.BIAS_ROWS,))(
    common.bias_without_rows
)
hazard(fused("GatherBlockQuantized"), since="1.23", until="1.26", ways=(Way.WHOLE_BLOCKS,))(
    common.odd_zero_points
)
hazard("Pad", until="1.30", ways=(Way.GATHERED,))(common.early_wrap)
hazard("AveragePool", until="1.28", ways=(Way.FLOOR_MODE, Way.AS_CONV))(common.counted_overhang)


@hazard("MaxPool", "AveragePool", until="1.20")
def extra_window(node: Site, on: Device) -> Answer | bool:
    """With `ceil_mode`, the result has a last window even if that starts past the image."""
    if not node.attribute("ceil_mode"):
        return False
    return not all(starts_inside(node, each) for each in windows(node)) and Answer.MAYBE


@hazard("AveragePool", since="1.21", until="1.24", ways=(Way.SEPARATE_PADDING,))
def counted_padding(node: Site, on: Device) -> bool:
    """From opset 19, `count_include_pad` is wrong unless all sides have the same padding."""
    is_uneven = pads_itself(node) or len(set(node.attribute("pads", ()))) > 1
    return node.signature.since >= 19 and bool(node.attribute("count_include_pad")) and is_uneven


@hazard("Resize", until="1.26")
def cropped_nearest(node: Site, on: Device) -> Answer | bool:
    """The kernel is wrong for some uses of `tf_crop_and_resize` in the mode `nearest`."""
    is_cropped = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    return is_cropped and node.attribute("mode", "nearest") == "nearest" and Answer.MAYBE


@hazard(fused("FastGelu"), error="1 or more dimensions")
def scalar_input(node: Site, on: Device) -> bool:
    """The kernel rejects a tensor without axes."""
    return on.facts[node.value("X")].shape == ()


@hazard(MHA, PACKED_ATTENTION, until="1.21", ways=(Way.FULL_BIAS,))
def bias_shared_by_heads(node: Site, on: Device) -> Answer | bool:
    """An `attention_bias` that the heads share is read at the wrong place for all of a batch but
    its first entry."""
    return node.has("attention_bias") and all_of(
        node.count("num_heads") > 1,
        equals(node, node.length("attention_bias", 1), 1),
        exceeds(node, node.length("attention_bias", 0), 1),
    )


@hazard(MHA, until="1.20")
def mask_with_other_keys(node: Site, on: Device) -> Answer | bool:
    """`key_padding_mask` is laid out as if there were as many new keys as queries. The kernel
    gives wrong values otherwise, and may write past the end of its buffer."""
    return node.has("key_padding_mask") and differs(
        node, node.length("query", 1), node.length("key", -2)
    )


@hazard(GQA, until="1.23", ways=(Way.NEWER_ATTRIBUTE, Way.FORMULA))
def wider_window(node: Site, on: Device) -> bool:
    """The window of `local_window_size` holds one key more than in later releases."""
    return bool(node.attribute("local_window_size", -1) > 0)


@hazard(fused("MatMulNBits"), error="Only 4b", until="1.22", costly=True)
def four_bits_only(node: Site, on: Device) -> bool:
    """The kernel takes only 4-bit weights."""
    return node.count("bits", 4) != 4


@hazard(
    fused("GatherBlockQuantized"), error="not supported", since="1.22", until="1.22", costly=True
)
def zero_points_of_bytes(node: Site, on: Device) -> bool:
    """A table of bytes with zero points does not load."""
    return node.dtype() == Type.UINT8 and node.has("zero_points")


PROFILE = Profile(names.CPU, "the CPU", hazards=hazard, has_own_memory=False, widens_fp16=True)
