import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import NORMS, RESHAPES
from fusions.analysis.views import part_of, permutation, view_chain
from fusions.graph import Array, Type, attribute, is_form, kind, operands, scalar, sole_reader
from fusions.passes.operands import along, is_constant
from fusions.passes.projections import PROJECTIONS, Projection
from fusions.rewrite import Match, Replacement, any_op, rule
from fusions.rewrite.reshaping import reshape

_ROTARY = "com.microsoft.RotaryEmbedding"
_WIDENING = Type.FLOAT16, Type.FLOAT
_LARGEST_BLOCK, _MOST_NODES = 1 << 16, 12


class Order(NamedTuple):
    """A shuffle that repeats in each block of a tensor's elements."""

    origins: Array
    """For each place in a block, the place that its element comes from."""
    run: int
    """How many neighbours always move together."""

    def across(self, width: dims.Dim) -> Array | None:
        """Return the origins for a row of this many channels, if it consists of whole blocks."""
        if not isinstance(width, int) or width % len(self.origins):
            return None
        return (np.arange(0, width, len(self.origins))[:, None] + self.origins).ravel()


@rule(any_op("Transpose"))
def channel_order_folding(m: Match) -> Replacement:
    """Where a Transpose only shuffles the channels that a MatMul gives or takes, shuffles the
    weights instead."""
    if (order := _order_of(m, m.root)) is None:
        return None
    siblings: dict[ir.Value, ir.Value] = {}
    if (reordered := _reordered(m, m.input(), order, siblings)) is None:
        return None
    return {m.output: reshape(m, reordered, m.shape(m.output)), **siblings}


@channel_order_folding.rule(any_op(*PROJECTIONS))
def _before_projection(m: Match) -> Replacement:
    if (projection := Projection.of(m.root)) is None:
        return None
    source, factors, shape = m.input(), list[ir.Value](), m.fact(m.input()).shape
    while node := m.take(source, *RESHAPES, "Mul", "Cast"):
        source, *others = operands(node)
        if kind(node) == "Cast" and (m.dtype(source), m.dtype(node.outputs[0])) != _WIDENING:
            return None
        if kind(node) == "Mul":
            (factor,) = others
            scales_rows = (m.fact(factor).shape or ())[-1:] == (1,)
            if m.fact(source).shape != shape or not scales_rows:
                return None
            factors.insert(0, factor)
    node = m.take(source, "Transpose")
    if node is None or (order := _order_of(m, node)) is None:
        return None
    if (channels := order.across(m.shape(m.input())[-1])) is None:
        return None
    source = reshape(m, operands(node)[0], m.shape(m.input()))
    for factor in factors:
        source = m.op.Mul(m.cast(source, m.dtype(factor)), factor)
    source = m.cast(source, m.dtype(m.input()))
    return projection.with_inputs(m, np.argsort(channels)).build(m, source)


@channel_order_folding.rule(any_op("Split"))
def _before_split(m: Match) -> Replacement:
    """Q, K and V that are split along an axis of their own become runs of the channels."""
    source, views = view_chain(m.input(), RESHAPES)
    readers = [sole_reader(value) for value in m.root.outputs]
    if not views or not all(reader and kind(reader) in RESHAPES for reader in readers):
        return None
    shape, rows = m.shape(m.input()), m.shape(source)[:-1]
    block, axis = dims.static(shape[len(rows) :]), m.site().axis(0, len(shape)) - len(rows)
    if shape[: len(rows)] != rows or block is None or axis < 0:
        return None
    m.include(*views)
    lengths = [dims.number(m.shape(value)[axis + len(rows)]) for value in m.root.outputs]
    parts = np.split(np.arange(math.prod(block)).reshape(block), np.cumsum(lengths[:-1]), axis)
    order, siblings = Order(np.concatenate(parts, None), 1), dict[ir.Value, ir.Value]()
    whole = _reordered(m, source, order, siblings) if math.prod(block[:axis]) > 1 else source
    if whole is None or siblings:
        return None
    widths = [part.size for part in parts]
    pieces = m.emit("Split", whole, outputs=len(parts), axis=len(rows), split=widths)
    return {old: reshape(m, new, m.shape(old)) for old, new in zip(m.root.outputs, pieces)}


def _order_of(m: Match, transpose: ir.Node) -> Order | None:
    shape = m.fact(transpose.inputs[0]).shape
    if not shape or is_form(m.graph):  # The other form needs the weights as they are.
        return None
    perm = permutation(transpose, m.facts)
    moved = [axis for axis, origin in enumerate(perm) if axis != origin]
    if not moved:
        return None
    first, last = moved[0], moved[-1]
    block = dims.static(shape[first:])
    if block is None or not 0 < math.prod(block) <= _LARGEST_BLOCK:
        return None
    origins = np.arange(math.prod(block)).reshape(block)
    origins = origins.transpose([axis - first for axis in perm[first:]])
    return Order(origins.ravel(), math.prod(block[last - first + 1 :]))


def _reordered(
    m: Match, value: ir.Value, order: Order, siblings: dict[ir.Value, ir.Value]
) -> ir.Value | None:
    """Rebuild a value with its channels in another order, back to the projection that makes it.

    The other outputs of a Split on the way are rebuilt too, and entered in `siblings`.
    """
    node = m.take(value, *PROJECTIONS, *RESHAPES, *NORMS, _ROTARY, "Add", "Mul", "Split")
    shape = m.fact(value).shape
    if node is None or not shape or len(m.nodes) > _MOST_NODES:
        return None
    name, source = kind(node), operands(node)[0]
    if name in RESHAPES or _treats_runs_alike(m, node, order):
        inner = _reordered(m, source, order, siblings)
        return None if inner is None else m.copy(node, inner)
    if (channels := order.across(shape[-1])) is None:
        return None
    if name == "Split":
        return _reordered_part(m, value, Order(channels, order.run), siblings)
    if name in ("Add", "Mul"):
        source, other = sorted(operands(node), key=is_constant)
        if not is_constant(other) or m.fact(source).shape != shape:
            return None
        if (inner := _reordered(m, source, order, siblings)) is None:
            return None
        if scalar(other) is None:
            other = m.constant(along(m, other, source, -1)[channels])
        return m.copy(node, inner, other)
    projection = Projection.of(node)
    return None if projection is None else projection.with_outputs(m, channels).build(m, source)


def _reordered_part(
    m: Match, value: ir.Value, order: Order, siblings: dict[ir.Value, ir.Value]
) -> ir.Value | None:
    part = part_of(value, m.facts)
    if part is None or part.axis != len(m.shape(value)) - 1:
        return None
    if not isinstance(width := m.shape(part.source)[-1], int):
        return None
    origins = np.arange(width)
    origins[part.start : part.start + part.length] = part.start + order.origins
    whole = Order(origins, math.gcd(order.run, part.start, width))
    if (inner := _reordered(m, part.source, whole, siblings)) is None:
        return None
    siblings.update(zip(part.node.outputs, m.copy_all(part.node, inner)))
    return siblings.pop(value)


def _treats_runs_alike(m: Match, node: ir.Node, order: Order) -> bool:
    """A norm does the same to all rows, and rotary embedding to all heads of a token."""
    shape = m.shape(node.outputs[0])
    if kind(node) == _ROTARY:
        head = dims.divide(shape[-1], attribute(node, "num_heads", 0))
        within_tokens = len(shape) == 3 and order.across(shape[-1]) is not None
        return within_tokens and head is not None and dims.divide(order.run, head) is not None
    return (
        kind(node) in NORMS
        and dims.divide(order.run, shape[-1]) is not None
        and attribute(node, "axis", -1) == -1
        and all(m.shape(each) == shape[-1:] for each in operands(node)[1:])
    )
