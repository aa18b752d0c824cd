"""Hazards of convolution, pooling and resizing."""

import math

import numpy as np

from fusions.analysis.dims import Unknowable
from fusions.analysis.fact import Site, paired
from fusions.analysis.windows import padded_windows, pads_itself, resized_axes
from fusions.graph import Type, array
from fusions.providers.hazard import Answer, Catalogue, Device, Way, any_of, exceeds
from fusions.providers.profiles import shared
from fusions.providers.profiles.shared import CONVOLUTIONS, GLOBAL_POOLS, POOLS

hazard = Catalogue()

hazard(*CONVOLUTIONS, ways=(Way.SEPARATE_PADDING,))(shared.pointwise_end_padding)
hazard(*CONVOLUTIONS, rare=True, ways=(Way.SEPARATE_PADDING,))(shared.end_padding_of_small_image)
hazard(*CONVOLUTIONS, ways=(Way.FEWER_AXES,))(shared.grouped_3d)
hazard(*CONVOLUTIONS, error="greater than 5D", ways=(Way.FEWER_AXES,))(shared.conv_rank)
hazard("MaxPool", error="OrtValue", ways=(Way.ON_CPU,))(shared.max_pool_indices)
hazard("MaxPool", error="column major", ways=(Way.SPELT_OUT, Way.ON_CPU))(shared.column_major)
hazard("Resize", error="Antialias", ways=(Way.AXIS_BY_AXIS,))(shared.antialias)
hazard("Resize", rare=True, ways=(Way.AXIS_BY_AXIS,))(shared.nearest_ties)
hazard(*CONVOLUTIONS, ways=(Way.WIDER_GROUPS,))(shared.grouped_vectors)
hazard(*CONVOLUTIONS, ways=(Way.IN_PIECES,))(shared.many_images)
hazard("ConvTranspose", since="1.22", ways=(Way.AS_CONV,))(shared.one_channel_groups)


@hazard(*CONVOLUTIONS, "ConvTranspose", error="should be", ways=(Way.SPELT_OUT,))
def omitted_attributes(node: Site, on: Device) -> bool:
    """Without `kernel_shape`, the kernel knows no defaults for strides, dilations and pads."""
    given = [node.attribute(name) for name in ("strides", "dilations", "pads")]
    is_known = node.node.op_type == "ConvTranspose" and len(node.shape("W")) > 3
    return not (node.attribute("kernel_shape") or all(given) or is_known)


@hazard(*CONVOLUTIONS, error="padding", ways=(Way.SEPARATE_PADDING,))
def uneven_3d_padding(node: Site, on: Device) -> bool:
    """Over three axes, the kernel takes only one amount of padding for all sides."""
    return len(node.shape("W")) == 5 and len(set(node.attribute("pads", ()))) > 1


@hazard(*CONVOLUTIONS, until="1.29", costly=True, ways=(Way.IN_FP32,))
def fp16_volumes(node: Site, on: Device) -> bool:
    """The shader for three axes does not compile in fp16."""
    return node.dtype() == Type.FLOAT16 and len(node.shape("W")) == 5


@hazard(*CONVOLUTIONS, error="padding parameter", ways=(Way.EXPLICIT_PADDING,))
def lower_3d_padding(node: Site, on: Device) -> bool:
    """Over three axes, the kernel does not know `SAME_LOWER`."""
    return len(node.shape("W")) == 5 and node.attribute("auto_pad") == "SAME_LOWER"


@hazard(*CONVOLUTIONS, *POOLS, until="1.27", ways=(Way.EXPLICIT_PADDING,))
def automatic_padding(node: Site, on: Device) -> Answer | bool:
    """With strides, the kernel does not round the length from which it works out `auto_pad`."""
    return pads_itself(node) and max(node.attribute("strides", [1])) > 1 and Answer.MAYBE


@hazard("MaxPool", "GlobalMaxPool", rare=True, costly=True)
def low_maximum(node: Site, on: Device) -> Answer | bool:
    """The kernel gives -100,000 for a window in which all numbers are less."""
    return node.dtype() == Type.FLOAT and Answer.MAYBE


@hazard(*CONVOLUTIONS, until="1.20", costly=True, ways=(Way.DILATED,))
def stale_batch(node: Site, on: Device) -> Answer | bool:
    """A pointwise convolution of several images is wrong if it reuses the shader for one."""
    if not _is_product(node):
        return False
    return any(length != 1 for length in node.shape()[2:]) and exceeds(node, node.length(0, 0), 1)


@hazard(*CONVOLUTIONS, until="1.20", costly=True, ways=(Way.IN_FP32,))
def past_the_weights(node: Site, on: Device) -> bool:
    """Unless each result has a multiple of 32 terms, the kernel multiplies by zero what lies past
    its weights. In fp16 that is often a NaN."""
    if node.dtype() != Type.FLOAT16 or not shared.is_plain_conv(node) or _is_product(node):
        return False
    return math.prod(node.fixed("W", at) for at in range(1, len(node.shape("W")))) % 32 != 0


def _is_product(node: Site) -> bool:
    is_dilated = max(node.attribute("dilations", [1])) > 1
    return not is_dilated and shared.is_plain_conv(node) and shared.is_pointwise(node)


@hazard("ConvTranspose", since="1.22", ways=(Way.AS_CONV,))
def two_channels_to_one(node: Site, on: Device) -> bool:
    """The shader that makes one channel of two does not compile."""
    return node.shape("W")[:2] == (2, 1) and node.count("group", 1) == 1


@hazard("ConvTranspose", error="2-dimensional", ways=(Way.AS_CONV,))
def transposed_rank(node: Site, on: Device) -> bool:
    """The provider claims a ConvTranspose over more than two axes, and then fails on it."""
    return len(node.shape("W")) > 4


@hazard("ConvTranspose", ways=(Way.SPELT_OUT, Way.CROPPED))
def uneven_cropping(node: Site, on: Device) -> Answer | bool:
    """The kernel crops both ends alike, and works out `auto_pad` and `output_shape` otherwise."""
    if pads_itself(node) or node.attribute("output_shape"):
        return Answer.MAYBE
    return any(each.after not in (each.before, each.before + 1) for each in padded_windows(node))


@hazard("ConvTranspose", until="1.20", ways=(Way.CROPPED,))
def uneven_line(node: Site, on: Device) -> bool:
    """Over one axis, the kernel is wrong unless it crops both ends alike."""
    return len(node.shape("W")) == 3 and len(set(node.attribute("pads", ()))) > 1


@hazard(*POOLS, error="ceil", ways=(Way.FLOOR_MODE, Way.ON_CPU))
def ceil_mode(node: Site, on: Device) -> bool:
    """The kernel rejects `ceil_mode`."""
    return bool(node.attribute("ceil_mode"))


@hazard(*POOLS, ways=(Way.AS_CONV, Way.ON_CPU))
def dilated_pool(node: Site, on: Device) -> bool:
    """The kernel ignores `dilations`."""
    return any(each > 1 for each in node.attribute("dilations", ()))


@hazard(*POOLS, *GLOBAL_POOLS, error="kernelShape", ways=(Way.FORMULA, Way.AS_CONV, Way.ON_CPU))
def pool_rank(node: Site, on: Device) -> bool:
    """The kernel pools over two axes at most."""
    return len(node.attribute("kernel_shape") or node.shape()[2:]) > 2


@hazard("Resize", costly=True, ways=(Way.AXIS_BY_AXIS,))
def rounded_lengths(node: Site, on: Device) -> Answer:
    """The kernel rounds a scaled length to the nearest number, where it should round down."""
    if (sizes := node.fact("sizes")) is not None and sizes.shape != (0,):
        return Answer.NO
    if (scales := array(node.operand("scales"))) is None:
        raise Unknowable
    return any_of(
        *(
            bool(np.float32(length) * scale % 1 >= 0.5)
            if isinstance(length := node.length(0, axis), int)
            else Answer.MAYBE
            for axis, scale in paired(resized_axes(node), list(scales))
            if scale % 1
        )
    )


@hazard("Resize", error="axes", ways=(Way.SPELT_OUT, Way.AXIS_BY_AXIS))
def scales_of_some_axes(node: Site, on: Device) -> bool:
    """The kernel rejects `scales` together with `axes`."""
    return bool(node.attribute("axes")) and node.has("scales")


@hazard("Resize", ways=(Way.IN_FP32,))
def fp16_coordinates(node: Site, on: Device) -> bool:
    """In fp16 the kernel rounds the coordinates between which it interpolates."""
    return node.dtype() == Type.FLOAT16 and node.attribute("mode", "nearest") != "nearest"


@hazard("Resize", costly=True, ways=(Way.AXIS_BY_AXIS,))
def unusual_coordinates(node: Site, on: Device) -> Answer | bool:
    """The kernel is wrong for some uses of `half_pixel_symmetric` and `tf_crop_and_resize`."""
    mode = node.attribute("coordinate_transformation_mode")
    return mode in ("half_pixel_symmetric", "tf_crop_and_resize") and Answer.MAYBE
