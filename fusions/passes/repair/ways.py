"""The table of builders: for each `Way`, one for every operator or one for each of some."""

from collections.abc import Callable

from fusions.analysis.fact import Site
from fusions.passes.repair import (
    arithmetic,
    attention,
    convolutions,
    group_query,
    movement,
    norms,
    pools,
    quantized,
    recurrent,
    shapes,
    types,
)
from fusions.passes.repair.pieces import Outputs
from fusions.providers.hazard import Way
from fusions.rewrite import Match

Build = Callable[[Match, Site], Outputs]

_MHA, _GQA = "MultiHeadAttention", "GroupQueryAttention"

_BUILDERS: dict[Way, Build | dict[str, Build]] = {
    Way.CPU_ONLY: {_MHA: attention.cpu_only},
    Way.FULL_BIAS: {_MHA: attention.full_bias},
    Way.BIAS_ROWS: {_MHA: attention.bias_rows},
    Way.RAISED_MASK: attention.raised_mask,
    Way.SCALED_QUERY: {_MHA: attention.scaled_query},
    Way.JOINED_HEADS: {_MHA: attention.joined_heads},
    Way.SCORES_OUTPUT: {_MHA: attention.scores_output},
    Way.WIDER_VALUES: {_MHA: attention.wider_values},
    Way.SPARE_QUERY: {_MHA: attention.spare_query},
    Way.EMPTY_PAST: {_GQA: group_query.empty_past},
    Way.SEPARATE_ROTARY: group_query.separate_rotary,
    Way.IDLE_SINK: {_GQA: group_query.idle_sink},
    Way.NEWER_ATTRIBUTE: {_GQA: group_query.newer_attribute},
    Way.ZERO_BETA: norms.zero_beta,
    Way.VIEW_BETWEEN: norms.view_between,
    Way.PRECOMPUTED: shapes.precomputed,
    Way.SPELT_OUT: {
        **dict.fromkeys(("Conv", "FusedConv", "ConvTranspose"), convolutions.spelt_out),
        "CumSum": types.narrow_axis,
        "DequantizeLinear": quantized.positive_axis,
        "Einsum": arithmetic.explicit_equation,
        "LayerNormalization": norms.with_mean,
        "MaxPool": pools.row_major,
        "Pad": movement.padded_everywhere,
        "Resize": pools.every_scale,
        "Slice": movement.ordered_slice,
        "Split": movement.split_with_sizes,
    },
    Way.SHIFTED: arithmetic.shifted_softmax,
    Way.ONE_TYPE: types.one_type,
    Way.FULL_OPERANDS: shapes.full_operands,
    Way.EQUAL_RANKS: shapes.equal_ranks,
    Way.ANOTHER_AXIS: shapes.another_axis,
    Way.FLATTENED: shapes.flattened,
    Way.SEPARATE_BIAS: quantized.separate_bias,
    Way.SMALLER_BLOCKS: quantized.smaller_blocks,
    Way.WHOLE_BLOCKS: {
        "MatMulNBits": quantized.whole_blocks,
        "GatherBlockQuantized": quantized.whole_bytes,
    },
    Way.AS_BYTES: quantized.as_bytes,
    Way.MORE_COLUMNS: quantized.more_columns,
    Way.BIAS_IN_WEIGHTS: recurrent.bias_in_weights,
    Way.EXPLICIT_PADDING: convolutions.explicit_padding,
    Way.SEPARATE_PADDING: convolutions.separate_padding,
    Way.SEPARATE_CROPPING: movement.separate_cropping,
    Way.FLOOR_MODE: pools.floor_mode,
    Way.CROPPED: convolutions.cropped_afterwards,
    Way.DILATED: convolutions.dilated,
    Way.MORE_CHANNELS: convolutions.more_channels,
    Way.WIDER_GROUPS: convolutions.wider_groups,
    Way.CHAIN_IN_FP32: types.chain_in_fp32,
    Way.IN_FP32: types.in_fp32,
    Way.IN_STAGES: {"Split": movement.split_in_stages, "Concat": movement.concat_in_stages},
    Way.IN_PIECES: shapes.in_pieces,
    Way.ONE_MORE_ROW: shapes.one_more_row,
    Way.GATHERED: {"Slice": movement.gathered_slice, "Pad": movement.gathered_pad},
    Way.AXIS_BY_AXIS: pools.axis_by_axis,
    Way.FORMULA: {
        **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), pools.global_as_reduction),
        "BiasAdd": arithmetic.bias_add,
        "BiasSplitGelu": arithmetic.bias_split_gelu,
        "Cast": types.one_cast,
        "DequantizeLinear": quantized.dequantized,
        "FusedConv": arithmetic.unfused_conv,
        "Gelu": arithmetic.fast_gelu,
        _GQA: group_query.spelt_out,
        "QuickGelu": arithmetic.quick_gelu,
        "ReduceLogSumExp": arithmetic.log_sum_exp,
        "SkipLayerNormalization": arithmetic.unfused_skip_norm,
        "SkipSimplifiedLayerNormalization": arithmetic.unfused_skip_norm,
    },
    Way.FEWER_AXES: {"Conv": convolutions.fewer_axes, "FusedConv": arithmetic.unfused_conv},
    Way.AS_CONV: {
        "ConvTranspose": convolutions.transposed_as_conv,
        "AveragePool": pools.average_as_conv,
    },
    Way.STEP_BY_STEP: recurrent.step_by_step,
    Way.ON_CPU: types.on_cpu,
}
"""`ForeignFusionLowering` carries out `Way.RESTATED`, before attention gets its kernel."""


def builder(way: Way, op_type: str) -> Build | None:
    found = _BUILDERS.get(way)
    return found.get(op_type) if isinstance(found, dict) else found
