"""Hazards of attention, the skip norms and the runtime's other own operators."""

import math

from fusions.analysis import dims
from fusions.analysis.dims import Unknowable
from fusions.analysis.fact import Site
from fusions.providers.hazard import (
    FP16_STATISTICS,
    Answer,
    Bound,
    Catalogue,
    Device,
    Way,
    all_of,
    any_of,
    differs,
    equals,
)
from fusions.providers.profiles import common
from fusions.providers.profiles.common import (
    MHA,
    PACKED_ATTENTION,
    SKIP_LAYER_NORM,
    SKIP_NORMS,
    SKIP_RMS_NORM,
)

hazard = Catalogue()

hazard(MHA, error="ask", ways=(Way.RESTATED,))(common.key_padding_mask)
hazard(MHA, error="not implemented", ways=(Way.RESTATED,))(common.packed_qkv)
hazard(MHA, ways=(Way.RESTATED,))(common.past_without_present)
hazard(MHA, PACKED_ATTENTION, error="attention_bias", ways=(Way.BIAS_ROWS, Way.RESTATED))(
    common.bias_without_rows
)
hazard(*SKIP_NORMS, weakness=FP16_STATISTICS)(common.fp16_skip_epsilon)
hazard(SKIP_LAYER_NORM, rare=True, weakness=FP16_STATISTICS)(common.fp16_skip_centring)


@hazard(MHA, PACKED_ATTENTION, error="attention_bias", ways=(Way.FULL_BIAS, Way.RESTATED))
def broadcast_bias(node: Site, on: Device) -> Answer | bool:
    """`attention_bias` must span every batch entry and every head."""
    return common.bias_is_shared(node)


@hazard(MHA, error="AddBiasReshape", costly=True, ways=(Way.RESTATED,))
def bias_of_one_token(node: Site, on: Device) -> Answer | bool:
    """The projection bias cannot be added to a single token."""
    lengths = (node.length(name, -2) for name in ("query", "key"))
    return node.has("bias") and any_of(*(equals(node, length, 1) for length in lengths))


@hazard(MHA, ways=(Way.RESTATED,))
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


@hazard(*SKIP_NORMS)
def skip_without_batch(node: Site, on: Device) -> Answer | bool:
    """The kernel is wrong for a skip that is shared by the batch."""
    source, skip = node.shape("input"), node.shape("skip")
    rows = skip[0] if len(skip) == 3 else 1
    return len(source) == 3 and all_of(equals(node, rows, 1), differs(node, rows, source[0]))


@hazard(*SKIP_NORMS)
def many_skip_rows(node: Site, on: Device) -> list[Bound]:
    """The kernel is wrong from 65,536 rows."""
    violation = "a skip norm has over 65,535 rows, which JSEP gets wrong; --runtime lifts that"
    return [Bound(dims.product(node.shape()[:-1]), 65_535, violation)]


@hazard(SKIP_RMS_NORM)
def skip_rms_bias(node: Site, on: Device) -> bool:
    """The kernel ignores the bias."""
    return node.has("bias")


@hazard(SKIP_LAYER_NORM, error="Beta must be 1D", ways=(Way.ZERO_BETA,))
def skip_bias_without_beta(node: Site, on: Device) -> bool:
    """The kernel takes a bias only after a beta."""
    return node.has("bias") and not node.has("beta")
