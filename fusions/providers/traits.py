"""What a provider does that its kernel table does not show."""

import onnx_ir as ir

from fusions.analysis.operators import REDUCTIONS
from fusions.graph import kind, operand, result
from fusions.providers.names import ACL, CPU, JS, WEBGPU

BROWSER = frozenset({WEBGPU, JS})
HOST_MEMORY = frozenset({CPU, ACL, None})
"""Providers that compute in the CPU's memory, so that nothing is copied to them."""

CLAIMS_SHAPE_ARITHMETIC = frozenset({WEBGPU, JS})
"""Providers that are asked twice because they prefer NHWC, and then take all that they can."""

INT64_OPS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Min", "Max", "Clip", "Where", "Cast", "Concat", "Expand"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
    | {"Reshape", "Unsqueeze", "Gather", "Tile", "Range", "ReduceSum"}
)
"""The operators that gain int64 on WebGPU under `enableInt64`."""

HOST_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Squeeze", "Unsqueeze", "Split", "Tile"), (1,)),
    **dict.fromkeys(("CumSum", "TopK", "Trilu", "ReduceLogSum", *REDUCTIONS), (1,)),
    "Clip": (1, 2),
    "DFT": (1, 2),
    "Pad": (1, 2, 3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Range": (0, 1, 2),
    "If": (0,),
    "Loop": (0, 1),
    "ConstantOfShape": (0,),
    "com.microsoft.GroupQueryAttention": (6,),
}
"""The inputs that a device kernel reads from the CPU's memory."""

HOST_OUTPUTS = frozenset({"Shape", "Size"})


def veto(provider: str, node: ir.Node) -> str | None:
    """Return why a provider turns down a node for which it has a kernel."""
    if provider in BROWSER and kind(node) == "com.microsoft.Attention":
        if operand(node, 3) is not None:
            return "it has a mask_index"
        if operand(node, 4) is not None or operand(node, 6) is not None or result(node, 1):
            return "it has a past or a present"
    return None
