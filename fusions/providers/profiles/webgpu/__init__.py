"""The native WebGPU provider: the Python plugin, and `onnxruntime-web/webgpu` from 1.23."""

import dataclasses

from fusions.providers import names
from fusions.providers.profile import Profile
from fusions.providers.profiles import common
from fusions.providers.profiles.webgpu import attention, capture, fused_ops, standard_ops, windows
from fusions.providers.releases import Span

_INT64_OPS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Min", "Max", "Clip", "Where", "Cast", "Concat", "Expand"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"Reshape", "Unsqueeze", "Gather", "Tile", "Range", "ReduceSum"}
)

PROFILE = Profile(
    names.WEBGPU,
    "native WebGPU",
    hazards=[
        each
        for part in (standard_ops, windows, attention, fused_ops, capture)
        for each in part.hazard
    ],
    limits=common.WEB_LIMITS,
    costs=dataclasses.replace(common.WEB_COSTS, branching=4),
    in_browsers=True,
    host_inputs=common.HOST_INPUTS,
    host_outputs=common.HOST_OUTPUTS,
    leaves_shape_arithmetic=False,  # It prefers NHWC, so it is asked twice and takes all it can.
    int64_ops=_INT64_OPS,
    veto=common.web_veto,
    revisions=[
        common.UNSHARED_CONSTANTS,
        (Span(last="1.23"), {"int64_ops": frozenset()}),
        (Span("1.33"), {"int64_ops": _INT64_OPS | {"Neg", "Abs", "Sign", "Relu"}}),
        (Span(last="1.31"), {"cpu_has_double": False}),  # The releases of onnxruntime-web.
    ],
)
