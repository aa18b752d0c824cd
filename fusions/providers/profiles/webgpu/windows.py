"""Hazards of convolution, pooling and resizing."""

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.analysis.windows import moves_rounded_up, windows
from fusions.graph import Type, operands, producer
from fusions.providers.hazard import EMPTY, Answer, Catalogue, Device, Way, any_of, exceeds
from fusions.providers.profiles import common, shared
from fusions.providers.profiles.shared import CONVOLUTIONS, GLOBAL_POOLS, POOLS

hazard = Catalogue()

_UPSTREAM = 64

hazard(*CONVOLUTIONS, ways=(Way.SEPARATE_PADDING,))(shared.pointwise_end_padding)
hazard(*CONVOLUTIONS, rare=True, ways=(Way.SEPARATE_PADDING,))(shared.end_padding_of_small_image)
hazard(*CONVOLUTIONS, error="grouped", ways=(Way.FEWER_AXES,))(shared.grouped_3d)
hazard(*CONVOLUTIONS, "ConvTranspose", error="Only Conv", ways=(Way.FEWER_AXES, Way.AS_CONV))(
    shared.conv_rank
)
hazard("MaxPool", error="Indices", ways=(Way.ON_CPU,))(shared.max_pool_indices)
hazard("MaxPool", error="column major", ways=(Way.SPELT_OUT, Way.ON_CPU))(shared.column_major)
hazard("Resize", error="antialias", ways=(Way.AXIS_BY_AXIS,))(shared.antialias)
hazard("Resize", rare=True, ways=(Way.AXIS_BY_AXIS,))(shared.nearest_ties)
hazard(*CONVOLUTIONS, until="1.30", ways=(Way.WIDER_GROUPS,))(shared.grouped_vectors)
hazard(*CONVOLUTIONS, until="1.23", ways=(Way.IN_PIECES,))(shared.many_images)
hazard("ConvTranspose", ways=(Way.AS_CONV,))(shared.one_channel_groups)
hazard("AveragePool", until="1.28", ways=(Way.FLOOR_MODE, Way.AS_CONV, Way.ON_CPU))(
    common.counted_overhang
)


@hazard(*CONVOLUTIONS, until="1.24", error="Only Conv", costly=True, ways=(Way.FEWER_AXES,))
@hazard(
    "ConvTranspose",
    name="transposed-volumes",
    until="1.30",
    error="Only Conv",
    costly=True,
    ways=(Way.AS_CONV,),
)
def volumes(node: Site, on: Device) -> bool:
    """The provider claims it over three axes, and then fails on it."""
    return len(node.shape("W")) == 5


@hazard(*CONVOLUTIONS, ways=(Way.MORE_CHANNELS,))
def channels_by_three(node: Site, on: Device) -> bool:
    """A convolution is wrong where its input channels are a multiple of 3 but not of 4, unless
    they are just 3, and its output channels are a multiple of 4."""
    if node.attribute("group", 1) > 1 or len(node.shape("W")) > 4:
        return False
    reads, writes = node.fixed("W", 1), node.fixed("W", 0)
    faulty = reads > 3 and reads % 3 == 0 and reads % 4 != 0 and writes % 4 == 0
    return faulty and not shared.is_pointwise(node)


@hazard(*CONVOLUTIONS, rare=True, costly=True)
def fp16_long_products(node: Site, on: Device) -> Answer | bool:
    """The kernel adds in fp16, so a result of thousands of terms can be off by over 2%."""
    terms = dims.product(node.shape("W")[1:])
    return node.dtype() == Type.FLOAT16 and not node.sizes.at_most(terms, 2048) and Answer.MAYBE


@hazard("ConvTranspose", until="1.24", ways=(Way.AS_CONV,))
def odd_channels_to_one(node: Site, on: Device) -> bool:
    """The kernel is wrong where it makes one channel of an odd number of them, from 5."""
    reads = node.fixed("W", 0) // node.count("group", 1)
    return node.fixed("W", 1) == 1 and reads > 3 and reads % 2 == 1


@hazard("Resize", error="raw_hash_map|ShaderModule", ways=(Way.AXIS_BY_AXIS,))
def old_resize_rank(node: Site, on: Device) -> bool:
    """In opset 10, the shader for the nearest neighbour does not compile for five axes."""
    is_nearest = node.attribute("mode", "nearest") == "nearest"
    return is_nearest and node.signature.since < 11 and len(node.shape()) > 4


@hazard("Resize", error="raw_hash_map|ShaderModule", ways=(Way.IN_FP32,))
def fp16_cubic(node: Site, on: Device) -> bool:
    """The shader for cubic resizing does not compile in fp16."""
    return node.attribute("mode") == "cubic" and node.dtype() == Type.FLOAT16


@hazard(*POOLS, error="merge shape", until="1.31", rare=True)
def window_in_padding(node: Site, on: Device) -> Answer | bool:
    """From opset 22, the model does not load if `ceil_mode` would start a window past the image."""
    if not node.flag("ceil_mode") or node.signature.since < 22:
        return False
    starts = ((w, moves_rounded_up(node, w)) for w in windows(node))
    return any_of(*(exceeds(node, n * w.stride + 1, w.length + w.before) for w, n in starts))


@hazard("ConvTranspose", error="Permutation", ways=(Way.SPELT_OUT, Way.CROPPED))
def output_shape(node: Site, on: Device) -> Answer | bool:
    """With `output_shape`, the change of layout can leave a model that does not load."""
    return bool(node.attribute("output_shape")) and Answer.MAYBE


@hazard(
    *(*CONVOLUTIONS, "ConvTranspose", *POOLS, *GLOBAL_POOLS),
    error="Invalid dispatch group size",
    rare=True,
    ways=(Way.PRECOMPUTED, Way.ONE_MORE_ROW),
    weakness=EMPTY,
)
def empty_batch(node: Site, on: Device) -> Answer | bool:
    """The kernel fails on an empty batch."""
    batch = node.length(0, 0)
    if isinstance(batch, int) or "Conv" in node.node.op_type:
        return shared.is_empty(node, (batch,))
    # A convolution on the way to a pool has failed on such a batch already.
    pending = [node.node]
    for each in pending:
        for value in operands(each) if len(pending) < _UPSTREAM else ():
            if producer(value, "Conv") and (on.facts[value].shape or ())[:1] == (batch,):
                return False
            pending += filter(None, [value.producer()])
    return shared.is_empty(node, (batch,))
