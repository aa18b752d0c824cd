"""Exporters spell a GroupNorm as an InstanceNormalization of a reshaped image."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.graph import MICROSOFT, Array, attribute, kind, operands, sole_reader
from fusions.passes.operands import along, is_constant
from fusions.rewrite import Match, Replacement, op, rule, var

x, gamma, beta = var(), var(), var()
norm = op.InstanceNormalization(op.Reshape(x, ...), ...)
normalized = op.Reshape(norm, ...)


@rule(op.Add(op.Mul(normalized, gamma), beta))
def group_norm_fusion(m: Match) -> Replacement:
    """Applies the scale and the shift of a GroupNorm in one node. With `--device-only`, replaces
    all of it and any SiLU after it by one GroupNorm."""
    shape = m.shape(m[normalized])
    if len(shape) < 3 or not (is_constant(m[gamma]) and is_constant(m[beta])):
        return None
    scale, shift = (along(m, m[each], m[normalized], 1) for each in (gamma, beta))
    if m.target.device_only and (found := _on_device(m, scale, shift)):
        return found
    m.nodes = {node: None for node in m.nodes if node.op_type in ("Add", "Mul")}
    statistics = np.zeros_like(scale), np.ones_like(scale)
    return m.op.BatchNormalization(
        m[normalized], scale.copy(), shift.copy(), *statistics, epsilon=0.0
    )


def _on_device(m: Match, scale: Array, shift: Array) -> Replacement:
    """The kernel takes the channels last, as the runtime's convolutions do."""
    node, shape, ranges = m.node(norm), m.shape(m[x]), m.ranges()
    grouped, ones, zeros = operands(node)
    batch, groups, *_ = m.shape(grouped)
    plain = ranges.within(ones, 1, 1) and ranges.within(zeros, 0, 0) and shape == m.shape(m.output)
    if not plain or len(shape) != 4 or batch != shape[0] or not dims.divide(shape[1], groups):
        return None
    silu = _silu_after(m.output)
    result = m.ms.GroupNorm(
        m.op.Transpose(m[x], perm=[0, 2, 3, 1]),
        *(each.astype(np.float32) for each in (scale, shift)),
        groups=dims.number(groups),
        activation=int(silu is not None),
        channels_last=1,
        epsilon=attribute(node, "epsilon", 1e-5),
    )
    if any(m.placement.support.miss(each, m.built[-1]) for each in m.target.devices):
        return None
    m.include(*filter(None, [silu]))
    return {(silu or m.root).outputs[0]: m.op.Transpose(result, perm=[0, 3, 1, 2])}


def _silu_after(value: ir.Value) -> ir.Node | None:
    reader = sole_reader(value)
    is_silu = (
        reader and kind(reader) == f"{MICROSOFT}.QuickGelu" and attribute(reader, "alpha") == 1
    )
    return reader if is_silu else None
