"""The table of builders, one for each `Way`."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from fusions.analysis.fact import Site
from fusions.passes.repair import attention, norms
from fusions.providers.hazard import Way
from fusions.rewrite import Match

Build = Callable[[Match, Site], Sequence[ir.Value] | ir.Value | None]
"""Returns what stands for the node's outputs, or None if this way does not suit the node."""

BUILDERS: dict[Way, Build] = {
    Way.FULL_BIAS: attention.full_bias,
    Way.BIAS_ROWS: attention.bias_rows,
    Way.SCALED_QUERY: attention.scaled_query,
    Way.JOINED_HEADS: attention.joined_heads,
    Way.CPU_ONLY: attention.cpu_only,
    Way.SCORES_OUTPUT: attention.scores_output,
    Way.WIDER_VALUES: attention.wider_values,
    Way.ZERO_BETA: norms.zero_beta,
    Way.VIEW_BETWEEN: norms.view_between,
}
