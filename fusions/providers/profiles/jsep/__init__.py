"""JSEP: the older WebGPU backend of onnxruntime-web, and the one in Transformers.js 3."""

from fusions.providers import names
from fusions.providers.profile import Profile
from fusions.providers.profiles import common
from fusions.providers.profiles.jsep import fused_ops, standard_ops, windows
from fusions.providers.releases import Span

PROFILE = Profile(
    names.JS,
    "JSEP",
    hazards=[*standard_ops.hazard, *windows.hazard, *fused_ops.hazard],
    limits=common.WEB_LIMITS,
    costs=common.WEB_COSTS,
    in_browsers=True,
    uploads_in_order=False,
    host_inputs=common.HOST_INPUTS,
    host_outputs=common.HOST_OUTPUTS,
    leaves_shape_arithmetic=False,  # It prefers NHWC, so it is asked twice and takes all it can.
    veto=common.web_veto,
    revisions=[(Span(last="1.20"), {"uploads_in_order": True}), common.UNSHARED_CONSTANTS],
)
