import math

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import NORMS, RESHAPES
from fusions.analysis.views import view_chain
from fusions.graph import (
    FP16_MAX,
    Array,
    Type,
    array,
    attribute,
    constant,
    is_used,
    operands,
    sole_reader,
)
from fusions.passes.operands import largest, rounded
from fusions.passes.repair.mending import mended
from fusions.providers.hazard import Way
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, var
from fusions.rewrite.reshaping import reshape


def _is_open(node: ir.Node, _: object) -> bool:
    """It accumulates in fp32, and has one reader, which reads nothing else of it."""
    alone = sole_reader(node.outputs[0]) is not None and not any(map(is_used, node.outputs[1:]))
    return alone and attribute(node, "stash_type", 1) == Type.FLOAT


k = var()
norm = any_op(*NORMS, where=_is_open)
narrowed = op.Cast(norm, ...)


@cleanup(op.Mul(norm, k))
def norm_folding(m: Match) -> Replacement:
    """Lets a normalization do the scaling, the shift and the fp16 casts that the model does around
    it."""
    node = m.node(norm)
    source, scale, *bias = operands(node)
    if (factor := _affine_operand(m, scale)) is None:
        return None
    if not bias and (content := array(scale)) is not None and (content == 1).all():
        return m.copy(node, source, factor)
    if not all(map(constant, (factor, scale, *bias))):
        return None
    wide = m.weight(factor).numpy().astype(np.float64)
    merged = [m.weight(each).numpy() * wide for each in (scale, *bias)]
    return m.copy(node, source, *_affine(m, merged, m.dtype(scale)))


@norm_folding.rule(op.Mul(narrowed, k))
def _scale_after_cast(m: Match) -> Replacement:
    """Scaling in fp32 only rounds less."""
    types = m.dtype(m[norm]), m.dtype(m.output)
    if types != (Type.FLOAT, Type.FLOAT16) or not (sole_reader(m[narrowed]) and constant(m[k])):
        return None
    source, scale, *bias = operands(node := m.node(norm))
    if bias or not m.ranges().within(scale, 1, 1) or (factor := _affine_operand(m, scale)) is None:
        return None
    return m.cast(m.copy(node, source, m.cast(factor, Type.FLOAT)), Type.FLOAT16)


@norm_folding.rule(op.Add(norm, k))
def _bias(m: Match) -> Replacement:
    node = m.node(norm)
    if node.op_type != "LayerNormalization" or m.site(node).has("B"):
        return None
    source, scale = operands(node)
    bias = _affine_operand(m, scale)
    return None if bias is None else m.copy(node, source, scale, bias)


@norm_folding.rule(op.Reshape(norm, ...))
def _flattened_rows(m: Match) -> Replacement:
    """Normalize before flattening the rows, if they are only unflattened again."""
    node, shape = m.node(norm), m.shape(m.output)
    source, _ = view_chain(operands(node)[0], RESHAPES)
    rows = [m.shape(m[norm])[-1:], *map(m.shape, operands(node)[1:])]
    same = m.shape(source) == shape and set(rows) == {shape[-1:]}
    return m.copy(node, source) if same and attribute(node, "axis", -1) == -1 else None


@norm_folding.rule(op.Cast(norm, ...))
def _casts(m: Match) -> Replacement:
    node = m.node(norm)
    wide, *affine = operands(node)
    if (cast := m.take(wide, "Cast")) is None or not all(map(constant, affine)):
        return None
    source = operands(cast)[0]
    in_fp16 = m.dtype(source) == m.dtype(m.output) == Type.FLOAT16
    if not in_fp16 or m.dtype(wide) != Type.FLOAT:
        return None
    narrowed = _affine(m, [m.weight(each).numpy() for each in affine], Type.FLOAT16)
    return mended(m, [m.copy(node, source, *narrowed)], without=[Way.IN_FP32])[0]


def _affine(m: Match, parts: list[Array], dtype: Type) -> list[ir.Value]:
    """A normalized element is at most the root of their number, and kernels scale it in fp16."""
    scale, *bias = parts
    reach = largest(scale) * math.sqrt(scale.size) + sum(map(largest, bias))
    m.require(dtype != Type.FLOAT16 or reach <= FP16_MAX, "the scaled norm might overflow in fp16")
    least = float(np.abs(scale).min(initial=1))
    return [rounded(m, scale, dtype), *(rounded(m, each, dtype, beside=least) for each in bias)]


def _affine_operand(m: Match, scale: ir.Value) -> ir.Value | None:
    """Return `k` in the shape of the norm's scale, if it is the same for every row."""
    shape, given, full = m.shape(scale), m.shape(m[k]), m.shape(m[norm])
    if shape != full[attribute(m.node(norm), "axis", -1) :] or not shape:
        return None
    if len(given) > len(full) or any(dim != 1 for dim in given[: -len(shape)]):
        return None
    if (content := array(m[k])) is not None and (extent := dims.static(shape)):
        if not all(a in (1, b) for a, b in zip(given[::-1], extent[::-1])):
            return None
        trailing = content.reshape(content.shape[-len(shape) :])
        return m.constant(np.broadcast_to(trailing, extent).copy())
    return reshape(m, m[k], shape) if given[-len(shape) :] == shape else None
