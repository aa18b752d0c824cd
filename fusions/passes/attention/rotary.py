"""Rotary position embedding.

The kernel gets the model's own cosines and sines, as a table with one row for each token. So
any `position_ids` and any length keep working, and nothing is precomputed.
"""

from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis.dims import Dim
from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import count_transposes, part_of, view_chain
from fusions.graph import Type, attribute, kind, operand, operands, sole_reader
from fusions.passes.attention.heads import join_heads, split_heads
from fusions.passes.attention.rotary_tables import halved
from fusions.rewrite import Match, Replacement, any_op, lowering, op, rule, var
from fusions.rewrite.lengths import size
from fusions.rewrite.reshaping import expand, reshape, transpose, with_rank

x, turned, cos, sin, first, second = (var() for _ in range(6))


class Pairs(NamedTuple):
    """A tensor whose last axis, up to `width`, is read as pairs of coordinates."""

    source: ir.Value
    width: int
    interleaved: bool


@rule(op.Add(op.Mul(x, cos), op.Mul(turned, sin)))
def rotary_embedding_fusion(m: Match) -> Replacement:
    """x * cos + rotate(x) * sin -> RotaryEmbedding: halved or interleaved, whole or partial."""
    joined = _joined(m, m[turned])
    negation = joined and m.take(joined[0], "Neg")
    pairs = joined and negation and _pairs(m, joined[1], operands(negation)[0], joined[2])
    if not pairs:
        return None
    part = part_of(m[x], m.facts)
    prefix = part and (part.source, part.start, part.length, part.step)
    if not (m[x] is pairs.source or prefix == (pairs.source, 0, pairs.width, 1)):
        return None
    m.require(m.shape(m.output) == m.shape(m[x]), "the tables may be larger than what they rotate")
    m.require(m.shape(m[x])[-1] == pairs.width, "the halves do not make up the whole")
    halves = []
    for table in (m[cos], m[sin]):
        m.require(m.shape(table)[-1:] == (pairs.width,), "a table does not span the pairs")
        halves.append(halved(m, table, interleaved=pairs.interleaved))
    return _rotated(m, pairs._replace(source=m[x]), *halves)


@rotary_embedding_fusion.rule(any_op("Concat", *RESHAPES))
def _by_coordinates(m: Match) -> Replacement:
    """The spelling that joins a * cos - b * sin and b * cos + a * sin."""
    joined = _joined(m, m.output)
    if not joined:
        return None
    for binding in _REAL.match(joined[0], m.binding):
        for both in _IMAGINARY.match(joined[1], binding):
            found = both.values
            pairs = None if both.flaw else _pairs(m, found[first], found[second], joined[2])
            if pairs and m.shape(pairs.source) == m.shape(m.output):
                m.include(*both.nodes)
                m.require(m.shape(found[cos])[-1:] == (pairs.width // 2,), "a table is broadcast")
                return _rotated(m, pairs, found[cos], found[sin])
    return None


_REAL = op.Sub(op.Mul(first, cos), op.Mul(second, sin))
_IMAGINARY = op.Add(op.Mul(second, cos), op.Mul(first, sin))


def _joined(m: Match, value: ir.Value) -> tuple[ir.Value, ir.Value, bool] | None:
    """Read a value as two others, side by side or (True) interleaved, along the last axis."""
    stacked, outer = view_chain(value, RESHAPES)
    node = stacked.producer()
    if node is None or kind(node) != "Concat" or len(node.inputs) != 2 or not m.fact(value).shape:
        return None
    shape, stack = m.shape(value), m.shape(stacked)
    if attribute(node, "axis") not in (-1, len(stack) - 1):
        return None
    m.include(node, *outer)
    left, right = operands(node)
    if not outer:
        return left, right, False
    (left, a), (right, b) = view_chain(left, RESHAPES), view_chain(right, RESHAPES)
    m.include(*a, *b)
    same = m.shape(left) == m.shape(right) == stack[:-1] and stack[:-2] == shape[:-1]
    return (left, right, True) if same and stack[-1] == 2 else None


def _pairs(m: Match, a: ir.Value, b: ir.Value, interleaved: bool) -> Pairs | None:
    """Check that `a` and `b` are the first and the second coordinates of one tensor's pairs."""
    one, two = part_of(a, m.facts), part_of(b, m.facts)
    if not one or not two or one.source is not two.source or kind(one.node) == "Gather":
        return None
    last, half = len(m.shape(one.source)) - 1, one.length
    wanted = [(last, 0, half, 2), (last, 1, half, 2)]
    if not interleaved:
        wanted = [(last, 0, half, 1), (last, half, half, 1)]
    return Pairs(one.source, 2 * half, interleaved) if [one[2:], two[2:]] == wanted else None


def _rotated(m: Match, pairs: Pairs, cosines: ir.Value, sines: ir.Value) -> Replacement:
    """Replace the root, or the Concat that puts the rest of each head back beside it."""
    reader, part = sole_reader(m.output), part_of(pairs.source, m.facts)
    if reader and part and kind(reader) == "Concat" and reader.inputs[0] is m.output:
        rest, shape = part_of(operands(reader)[-1], m.facts), m.shape(part.source)
        last = len(shape) - 1
        if (
            len(reader.inputs) == 2
            and m.shape(reader.outputs[0]) == shape
            and part[2:] == (last, 0, pairs.width, 1)
            and rest is not None
            and rest[1:] == (part.source, last, pairs.width, shape[-1] - pairs.width, 1)
        ):
            m.include(reader)
            return {
                reader.outputs[0]: rotate(m, pairs._replace(source=part.source), cosines, sines)
            }
    return rotate(m, pairs, cosines, sines)


def rotate(m: Match, pairs: Pairs, cosines: ir.Value, sines: ir.Value) -> ir.Value:
    """Build the kernel for tables that have one number for each pair, and broadcast."""
    shape = m.shape(pairs.source)
    m.require(len(shape) in (3, 4), "the kernel takes rank 3 or 4")
    m.require(m.shape(cosines) == m.shape(sines), "the two tables differ in shape")
    source, *tables = (with_rank(m, v, len(shape)) for v in (pairs.source, cosines, sines))
    if len(shape) == 3:
        source, *tables = (m.op.Unsqueeze(v, axes=[2]) for v in (source, *tables))
    heads_first = m.shape(tables[0])[2] != 1 or (
        m.shape(tables[0])[1] == 1 and not isinstance(m.shape(source)[2], int)
    )
    if heads_first:
        m.require(m.shape(tables[0])[1] == 1, "the tables differ from head to head")
    else:
        source = transpose(m, source, (0, 2, 1, 3))
    batch, heads, tokens, width = m.shape(source)
    heads, width = m.fixed(heads, "number of heads"), m.fixed(width, "head size")
    rows, columns = m.shape(tables[0])[0], m.shape(tables[0])[2 if heads_first else 1]
    m.require(rows in (1, batch) and columns in (1, tokens), "a table may not fit the tokens")
    half = pairs.width // 2
    tables = [expand(m, reshape(m, t, (rows, columns, half)), (rows, tokens, half)) for t in tables]
    tables = [reshape(m, table, (rows * tokens, half)) for table in tables]
    # The kernel wants a table with at least as many rows as tokens, which an empty batch lacks.
    as_one_sequence = rows != 1 and not m.sizes.positive(batch)
    joined = as_one_sequence or not heads_first or _was_transposed(m, pairs.source)
    source = join_heads(m, source) if joined else source
    if as_one_sequence:
        source = reshape(m, source, (1, batch * tokens, heads * width))
    result = m.ms.RotaryEmbedding(
        source,
        [0] if rows == 1 or as_one_sequence else _row_numbers(m, batch, tokens),
        *tables,
        interleaved=int(pairs.interleaved),
        num_heads=heads,
        rotary_embedding_dim=pairs.width if pairs.width != width else 0,
    )
    if joined:
        result = split_heads(m, reshape(m, result, (batch, tokens, heads * width)), heads)
    return reshape(m, result if heads_first else transpose(m, result, (0, 2, 1, 3)), shape)


def _row_numbers(m: Match, batch: Dim, tokens: Dim) -> ir.Value:
    """Count the tokens on the device. A single number, in contrast, is the first one's row."""
    count = m.vouch(m.op.Range(0, size(m, batch * tokens, Type.INT32), 1), (batch * tokens,))
    return m.cast(reshape(m, count, (batch, tokens)), Type.INT64)


def _was_transposed(m: Match, value: ir.Value) -> bool:
    part = part_of(value, m.facts)
    return bool(count_transposes(view_chain(part.source if part else value)[1]))


@lowering(any_op("RotaryEmbedding"))
def standard_rotary_lowering(m: Match) -> Replacement:
    """Turn the opset-23 RotaryEmbedding into the runtime's own, which any opset can hold."""
    source, tables = m.input(), [m.input(1), m.input(2)]
    if (positions := operand(m.root, 3)) is not None:
        tables = [m.op.Gather(table, positions) for table in tables]
    flat = len(m.shape(source)) == 3
    if flat:
        source = split_heads(m, source, m.site().count("num_heads"))
    width = m.fixed(attribute(m.root, "rotary_embedding_dim") or m.shape(source)[3], "head size")
    m.require(m.shape(tables[0])[2:] == (width // 2,), "a table does not span the pairs")
    pairs = Pairs(source, width, attribute(m.root, "interleaved") == 1)
    result = rotate(m, pairs, *(m.op.Unsqueeze(table, axes=[1]) for table in tables))
    return join_heads(m, result) if flat else result
