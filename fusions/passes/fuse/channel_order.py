import math

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import NORMS, RESHAPES
from fusions.analysis.views import part_of, permutation
from fusions.graph import Array, attribute, kind, operands, scalar
from fusions.passes.operands import along, is_constant
from fusions.passes.projections import PROJECTIONS, Projection
from fusions.rewrite import Match, Replacement, any_op, rule
from fusions.rewrite.reshaping import reshape

_ROTARY = "com.microsoft.RotaryEmbedding"


@rule(any_op("Transpose"))
def channel_order_folding(m: Match) -> Replacement:
    """Fold a Transpose that only reorders channels into the projection before or after it."""
    found = _reordering(m, m.root)
    siblings: dict[ir.Value, ir.Value] = {}
    reordered = found and _reordered(m, m.input(), *found, siblings)
    return reordered and {m.output: reshape(m, reordered, m.shape(m.output)), **siblings}


@channel_order_folding.rule(any_op(*PROJECTIONS))
def _before_projection(m: Match) -> Replacement:
    projection, source, factors = Projection.of(m.root), m.input(), []
    while projection and (node := m.take(source, *RESHAPES, "Mul")):
        source, *others = operands(node)
        if kind(node) == "Mul":
            shape = m.fact(m.input()).shape
            if m.fact(source).shape != shape or (m.fact(others[0]).shape or (0,))[-1] != 1:
                return None
            factors += others
    node = m.take(source, "Transpose")
    found = _reordering(m, node) if node and projection else None
    order = _tiled(found[0], m.shape(m.input())[-1]) if found else None
    if node is None or projection is None or order is None:
        return None
    source = reshape(m, operands(node)[0], m.shape(m.input()))
    for factor in reversed(factors):
        source = m.op.Mul(source, factor)
    return projection.with_inputs(m, np.argsort(order)).build(m, source)


def _reordering(m: Match, node: ir.Node) -> tuple[Array, int] | None:
    """Return the order in which a Transpose reads each block, and the length of unbroken runs."""
    shape = m.fact(node.inputs[0]).shape
    perm = permutation(node, m.facts) if shape else []
    moved = [axis for axis, origin in enumerate(perm) if axis != origin]
    block = dims.static(shape[moved[0] :]) if shape and moved else None
    if block is None or not 0 < math.prod(block) <= 1 << 16:
        return None
    order = np.arange(math.prod(block)).reshape(block)
    order = order.transpose([axis - moved[0] for axis in perm[moved[0] :]])
    return order.ravel(), math.prod(block[moved[-1] - moved[0] + 1 :])


def _tiled(order: Array, width: dims.Dim) -> Array | None:
    if not isinstance(width, int) or width % len(order):
        return None
    return (np.arange(0, width, len(order))[:, None] + order).ravel()


def _reordered(
    m: Match, value: ir.Value, order: Array, run: int, siblings: dict[ir.Value, ir.Value]
) -> ir.Value | None:
    """Rebuild a value with its channels in another order, back to the projection that makes it.

    The other outputs of a Split on the way are rebuilt too, and entered in `siblings`.
    """
    node = m.take(value, *PROJECTIONS, *RESHAPES, *NORMS, _ROTARY, "Add", "Mul", "Split")
    shape = m.fact(value).shape
    if node is None or not shape or len(m.nodes) > 12:
        return None
    name, (source, *others) = kind(node), operands(node)
    whole = _tiled(order, shape[-1])
    if name in PROJECTIONS:
        if whole is None or (projection := Projection.of(node)) is None:
            return None
        return projection.with_outputs(m, whole).build(m, source)
    if name == "Split":
        part, width = part_of(value, m.facts), m.shape(source)[-1]
        if (
            whole is None
            or part is None
            or part.axis != len(shape) - 1
            or not isinstance(width, int)
        ):
            return None
        order = np.arange(width)
        order[part.start : part.start + part.length] = part.start + whole
        inner = _reordered(m, source, order, math.gcd(run, part.start), siblings)
        siblings.update(zip(node.outputs, m.copy_all(node, inner)) if inner else ())
        return siblings.pop(value, None)
    if name in ("Add", "Mul"):
        source, other = sorted((source, others[0]), key=is_constant)
        if whole is None or not is_constant(other) or m.fact(source).shape != shape:
            return None
        inner = _reordered(m, source, order, run, siblings)
        if inner is not None and scalar(other) is None:
            other = m.constant(along(m, other, source, -1)[whole])
        return inner and m.copy(node, inner, other)
    if name == _ROTARY:  # It turns all heads of a token alike.
        head = dims.divide(shape[-1], attribute(node, "num_heads", 0))
        if len(shape) != 3 or whole is None or not head or dims.divide(run, head) is None:
            return None
    elif name in NORMS and (
        dims.divide(run, shape[-1]) is None
        or attribute(node, "axis", -1) != -1
        or any(m.shape(each) != shape[-1:] for each in others)
    ):
        return None
    inner = _reordered(m, source, order, run, siblings)
    return inner and m.copy(node, inner)
