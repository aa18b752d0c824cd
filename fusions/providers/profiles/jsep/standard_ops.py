"""Hazards of standard operators."""

from fusions.analysis.fact import Site
from fusions.providers.hazard import Catalogue, Device

hazard = Catalogue()


@hazard("Slice")
def slice_axes_out_of_order(node: Site, on: Device) -> bool:
    """The kernel takes a list of all axes to be in order."""
    if node.has("axes") and node.shape("axes") == (1,):
        return False
    axes = node.axes(len(node.shape())) or []
    return len(axes) == len(node.shape()) and axes != sorted(axes)


@hazard("Split")
def split_without_sizes(node: Site, on: Device) -> bool:
    """The kernel splits wrongly along an axis that is not fixed, unless the sizes are given."""
    if node.has("split") or node.attribute("split"):
        return False
    return not isinstance(node.length(0, node.attribute("axis", 0)), int)
