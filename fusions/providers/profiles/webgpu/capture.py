"""What goes wrong under graph capture."""

from fusions.analysis.fact import Site
from fusions.analysis.operators import MHA, REDUCTIONS, RESHAPES
from fusions.providers.hazard import Answer, Catalogue, Device, any_of, differs
from fusions.providers.profiles.webgpu.attention import has_odd_heads, result_width

hazard = Catalogue()


@hazard(MHA)
def qk_output_under_capture(node: Site, on: Device) -> bool:
    """The `qk` output, which avoids the flash kernel, is wrong under graph capture; name an adapter
    on which the flash kernel is right."""
    return on.graph_capture and node.result("qk") is not None


@hazard(MHA)
def odd_heads_under_capture(node: Site, on: Device) -> Answer | bool:
    """Under graph capture, all heads must have one size, which is a multiple of 4."""
    return on.graph_capture and any_of(
        has_odd_heads(node), differs(node, result_width(node), node.length("query", 2))
    )


@hazard(*RESHAPES, "Identity")
def output_view_under_capture(node: Site, on: Device) -> bool:
    """An output that is only a view of another tensor keeps its first values under capture."""
    return on.graph_capture and node.node.outputs[0].is_graph_output()


@hazard(*REDUCTIONS)
def idle_reduction_under_capture(node: Site, on: Device) -> bool:
    """A reduction over no axes keeps its first values under graph capture."""
    if not on.graph_capture:
        return False
    return node.shape() == () or bool(
        node.attribute("noop_with_empty_axes") and not node.numbers("axes")
    )


@hazard("If", "Loop", "Scan", error="control flow")
def control_flow_under_capture(node: Site, on: Device) -> bool:
    """A model with control flow does not load under graph capture."""
    return on.graph_capture
