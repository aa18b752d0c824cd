"""Operators in terms of simpler ones."""

import numpy as np
import onnx_ir as ir

from fusions.analysis.axes import reduced_axes, softmax_axis
from fusions.analysis.fact import Site
from fusions.graph import Type, attributes, is_used
from fusions.passes.repair.pieces import Outputs, first
from fusions.rewrite import Match

_ACTIVATION_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_ACTIVATION_PARAMETERS |= {"Clip": ("min", "max")}


def shifted_softmax(m: Match, node: Site) -> Outputs:
    scores, axis = first(node), softmax_axis(node)
    axes = [axis] if node.signature.since >= 13 else list(range(axis, len(node.shape())))
    return m.copy(node.node, m.op.Sub(scores, m.op.ReduceMax(scores, axes=axes)))


def log_sum_exp(m: Match, node: Site) -> Outputs:
    """The shift is kept finite, so that infinities pass through."""
    if not node.dtype().is_floating_point():
        return None
    axes = reduced_axes(node)
    source, limit = m.cast(first(node), Type.FLOAT), float(np.finfo(np.float32).max)
    shift = m.op.Clip(m.op.ReduceMax(source, axes=axes), min=-limit, max=limit)
    total = m.op.ReduceSum(m.op.Exp(m.op.Sub(source, shift)), axes=axes)
    result = m.cast(m.op.Add(m.op.Log(total), shift), node.dtype())
    return result if node.attribute("keepdims", 1) else m.op.Squeeze(result, axes=axes)


def fast_gelu(m: Match, node: Site) -> Outputs:
    return m.ms.FastGelu(first(node))


def quick_gelu(m: Match, node: Site) -> Outputs:
    source, alpha = first(node), node.attribute("alpha", 1.702)
    return m.op.Mul(source, m.op.Sigmoid(source if alpha == 1 else m.op.Mul(source, alpha)))


def explicit_equation(m: Match, node: Site) -> Outputs:
    inputs, arrow, _ = node.attribute("equation").replace(" ", "").partition("->")
    once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
    if "." in inputs:
        return None
    kept = m.copy(node.node, equation=f"{inputs}->{''.join(once)}")
    return m.op.ReduceSum(kept, keepdims=0) if arrow else kept


def unfused_conv(m: Match, node: Site) -> Outputs:
    settings = attributes(node.node)
    activation, numbers = settings.pop("activation", None), settings.pop("activation_params", ())
    result = m.op.Conv(*node.node.inputs[:3], **settings)
    if (addend := node.operand("Z")) is not None:
        result = m.op.Add(result, addend)
    parameters = dict(zip(_ACTIVATION_PARAMETERS.get(activation, ()), numbers))
    return m.emit(activation, result, **parameters) if activation else result


def bias_add(m: Match, node: Site) -> Outputs:
    return m.op.Add(m.op.Add(first(node), node.value("bias")), node.value("skip"))


def bias_split_gelu(m: Match, node: Site) -> Outputs:
    biased, half = m.op.Add(first(node), node.value("bias")), node.fixed(0, -1) // 2
    left, right = m.emit("Split", biased, outputs=2, axis=2, split=[half, half])
    return m.op.Mul(left, m.ms.Gelu(right))


def unfused_skip_norm(m: Match, node: Site) -> Outputs:
    if any(map(is_used, node.node.outputs[1:3])):
        return None
    total: ir.Value = m.op.Add(first(node), node.value("skip"))
    if (bias := node.operand("bias")) is not None:
        total = m.op.Add(total, bias)
    affine, epsilon = (node.value("gamma"), node.operand("beta")), node.attribute("epsilon", 1e-12)
    op = node.node.op_type.removeprefix("Skip")
    return [*m.emit(op, total, *affine, axis=-1, epsilon=epsilon), total, total, total]
