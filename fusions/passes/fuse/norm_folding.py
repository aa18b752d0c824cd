import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import NORMS, RESHAPES
from fusions.analysis.views import view_chain
from fusions.graph import Type, array, attribute, is_used, operand, operands, sole_reader
from fusions.passes.operands import finite
from fusions.rewrite import Kind, Match, Replacement, any_op, op, rule, var
from fusions.rewrite.reshaping import reshape

k = var()
norm = any_op(*NORMS)


@rule(op.Mul(norm, k), kind=Kind.CLEANUP)
def norm_folding(m: Match) -> Replacement:
    """Fold a scale, a bias, and casts from and back to fp16, into a norm.

    The kernels accumulate in fp32 whatever their type, so nothing overflows that did not.
    """
    node = _unshared(m)
    source, scale, *bias = operands(node)
    factor = _affine_operand(m, scale)
    if not bias and (content := array(scale)) is not None and (content == 1).all():
        return m.copy(node, source, factor)
    merged = (
        m.weight(each).numpy() * m.weight(factor).numpy().astype("f8") for each in (scale, *bias)
    )
    return m.copy(node, source, *(finite(m, each, m.dtype(scale)) for each in merged))


@norm_folding.rule(op.Add(norm, k))
def _bias(m: Match) -> Replacement:
    node = _unshared(m)
    m.require(node.op_type == "LayerNormalization" and not operand(node, 2), "it takes no bias")
    source, scale = operands(node)
    return m.copy(node, source, scale, _affine_operand(m, scale))


@norm_folding.rule(op.Reshape(norm, ...))
def _flattened_rows(m: Match) -> Replacement:
    """Normalize before flattening the rows, if they are only unflattened again."""
    node = _unshared(m)
    source, _ = view_chain(operands(node)[0], RESHAPES)
    shape = m.shape(m.output)
    m.require(m.shape(source) == shape and shape[-1:] == m.shape(m[norm])[-1:], "rows change")
    m.require(attribute(node, "axis", -1) == -1, "it has several axes")
    m.require(all(m.shape(each) == shape[-1:] for each in operands(node)[1:]), "it scales rows")
    return m.copy(node, source)


@norm_folding.rule(op.Cast(norm, ...))
def _casts(m: Match) -> Replacement:
    node = _unshared(m)
    wide, *affine = operands(node)
    source = operands(m.need(m.take(wide, "Cast"), "its input is not cast"))[0]
    types = m.dtype(source), m.dtype(wide), m.dtype(m.output)
    m.require(types == (Type.FLOAT16, Type.FLOAT, Type.FLOAT16), "it is not fp32 within fp16")
    return m.copy(node, source, *(finite(m, m.weight(v).numpy(), Type.FLOAT16) for v in affine))


def _unshared(m: Match) -> ir.Node:
    node = m.node(norm)
    alone = sole_reader(m[norm]) is m.root
    m.require(alone and not any(map(is_used, node.outputs[1:])), "the norm has other readers")
    m.require(attribute(node, "stash_type", 1) == Type.FLOAT, "it does not accumulate in fp32")
    return node


def _affine_operand(m: Match, scale: ir.Value) -> ir.Value:
    """Return `k` in the shape of the norm's scale."""
    shape, given, full = m.shape(scale), m.shape(m[k]), m.shape(m[norm])
    m.require(shape == full[attribute(m.node(norm), "axis", -1) :], "its scale is broadcast")
    m.require(len(given) <= len(full) and all(d == 1 for d in given[: -len(shape)]), "per row")
    if (content := array(m[k])) is not None and (extent := dims.static(shape)):
        trailing = content.reshape(content.shape[-len(shape) :])
        m.require(all(a in (1, b) for a, b in zip(given[::-1], extent[::-1])), "it widens the norm")
        return m.constant(np.broadcast_to(trailing, extent).copy())
    m.require(given[-len(shape) :] == shape, "it is not of the normalized shape")
    return reshape(m, m[k], shape)
