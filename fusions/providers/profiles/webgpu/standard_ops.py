"""Hazards of standard operators."""

from fusions.analysis.fact import Site
from fusions.providers.hazard import Answer, Catalogue, Device, all_of, differs, equals

hazard = Catalogue()


@hazard("RotaryEmbedding")
def rotary_shared_table(node: Site, on: Device) -> Answer | bool:
    """Without position ids, tables that are shared by the batch give wrong values."""
    if node.has("position_ids"):
        return False
    rows = node.length("cos_cache", 0)
    return all_of(equals(node, rows, 1), differs(node, rows, node.length("X", 0)))


@hazard("Conv", error="Conv")
def conv_rank(node: Site, on: Device) -> bool:
    """The provider claims grouped 3-D and all 4-D convolutions, and then fails on them."""
    return len(node.shape("W")) > (4 if node.attribute("group", 1) > 1 else 5)


@hazard("MaxPool", error="MaxPool")
def max_pool_indices(node: Site, on: Device) -> bool:
    """The provider claims MaxPool with its `Indices` output, and then fails on it."""
    return node.result("Indices") is not None
