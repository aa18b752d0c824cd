"""Rotary position embedding.

The kernel gets the model's own cosines and sines, as a table with one row for each token. So
any `position_ids` and any length keep working, and nothing is precomputed.
"""

from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis.dims import Dim
from fusions.analysis.operators import NORMS, RESHAPES, VIEWS
from fusions.analysis.terms import along_last_axis, negated
from fusions.analysis.views import count_transposes, part_of, view_chain
from fusions.graph import Type, attribute, kind, operands, producer, sole_reader
from fusions.passes.attention.heads import join_heads, split_heads
from fusions.passes.attention.rotary_tables import halved, members
from fusions.rewrite import Match, Replacement, any_op, lowering, op, rule, var
from fusions.rewrite.lengths import size
from fusions.rewrite.reshaping import expand, reshape, transpose, with_rank

_WIDEST = 512
x, turned, cos, sin, first, second = (var() for _ in range(6))


class Pairs(NamedTuple):
    """A tensor whose last axis, up to `width`, is read as pairs of coordinates."""

    source: ir.Value
    width: int
    interleaved: bool


class Joined(NamedTuple):
    """Two values that a third holds along its last axis, interleaved or side by side."""

    left: ir.Value
    right: ir.Value
    interleaved: bool


@rule(op.Add(op.Mul(x, cos), op.Mul(turned, sin)))
def rotary_embedding_fusion(m: Match) -> Replacement:
    """Replaces the slices and products that rotate queries and keys by their positions, x * cos +
    rotate(x) * sin, by one RotaryEmbedding."""
    if (pairs := _plain_pairs(m) or _traced_pairs(m)) is None:
        return None
    m.require(m.shape(m.output) == m.shape(m[x]), "the tables may be larger than what they rotate")
    halves = []
    for table in (m[cos], m[sin]):
        m.require(m.shape(table)[-1:] == (pairs.width,), "a table may not span the pairs")
        halves.append(halved(m, table, pairs.width, interleaved=pairs.interleaved))
    return _rotated(m, pairs._replace(source=m[x]), *halves)


def _plain_pairs(m: Match) -> Pairs | None:
    """Read the usual spelling, which is quick."""
    joined = _joined(m, m[turned])
    if joined is None or (negation := m.take(joined.left, "Neg")) is None:
        return None
    pairs = _pairs(m, joined.right, operands(negation)[0], joined.interleaved)
    fits = pairs and (m[x] is pairs.source or _is_part(m, m[x], pairs.source, 0, pairs.width))
    return pairs if fits else None


def _traced_pairs(m: Match) -> Pairs | None:
    """Read any other, by following each element of a row."""
    shape = m.fact(m[x]).shape
    if not shape or m.fact(m[turned]).shape != shape or not isinstance(width := shape[-1], int):
        return None
    if not producer(view_chain(m[turned])[0], "Concat") or width % 2 or width > _WIDEST:
        return None
    plain, rotated = along_last_axis(m.facts, width, m[x], m[turned])
    for interleaved in (False, True):
        one, other = members(width, interleaved=interleaved)
        if (rotated[one], rotated[other]) == (list(map(negated, plain[other])), plain[one]):
            return Pairs(m[x], width, interleaved)
    return None


@rotary_embedding_fusion.rule(any_op("Concat", *RESHAPES))
def _by_coordinates(m: Match) -> Replacement:
    """The spelling that joins a * cos - b * sin and b * cos + a * sin."""
    joined = _joined(m, m.output)
    if joined is None:
        return None
    for real in _REAL.match(joined.left, m.binding):
        for both in _IMAGINARY.match(joined.right, real):
            found = both.values
            pairs = _pairs(m, found[first], found[second], joined.interleaved)
            if pairs and not both.flaw and m.shape(pairs.source) == m.shape(m.output):
                m.include(*both.nodes)
                m.require(m.shape(found[cos])[-1:] == (pairs.width // 2,), "a table is broadcast")
                return _rotated(m, pairs, found[cos], found[sin])
    return None


_REAL = op.Sub(op.Mul(first, cos), op.Mul(second, sin))
_IMAGINARY = op.Add(op.Mul(second, cos), op.Mul(first, sin))


def _joined(m: Match, value: ir.Value) -> Joined | None:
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
        return Joined(left, right, interleaved=False)
    (left, a), (right, b) = view_chain(left, RESHAPES), view_chain(right, RESHAPES)
    m.include(*a, *b)
    same = m.shape(left) == m.shape(right) == stack[:-1] and stack[:-2] == shape[:-1]
    return Joined(left, right, interleaved=True) if same and stack[-1] == 2 else None


def _pairs(m: Match, a: ir.Value, b: ir.Value, interleaved: bool) -> Pairs | None:
    """Check that `a` and `b` are the first and the second coordinates of one tensor's pairs."""
    if (part := part_of(a, m.facts)) is None or kind(part.node) == "Gather":
        return None
    source, half = part.source, part.length
    start, step = (1, 2) if interleaved else (half, 1)
    if _is_part(m, a, source, 0, half, step) and _is_part(m, b, source, start, half, step):
        return Pairs(source, 2 * half, interleaved)
    return None


def _is_part(
    m: Match, value: ir.Value, source: ir.Value, start: int, length: Dim, step: int = 1
) -> bool:
    """Return whether a value is these elements of a source's last axis."""
    part = part_of(value, m.facts)
    if part is None or part.source is not source or part.axis != len(m.shape(source)) - 1:
        return False
    return (part.start, part.length, part.step) == (start, length, step)


def _rotated(m: Match, pairs: Pairs, cosines: ir.Value, sines: ir.Value) -> Replacement:
    """Replace the root, or the Concat that puts the rest of each head back beside it."""
    join, part = sole_reader(m.output), part_of(pairs.source, m.facts)
    if join and part and kind(join) == "Concat" and join.inputs[:-1] == (m.output,):
        whole, rest, shape = part.source, operands(join)[-1], m.shape(part.source)
        if (
            m.shape(join.outputs[0]) == shape
            and _is_part(m, pairs.source, whole, 0, pairs.width)
            and _is_part(m, rest, whole, pairs.width, shape[-1] - pairs.width)
        ):
            m.include(join)
            return {join.outputs[0]: rotate(m, pairs._replace(source=whole), cosines, sines)}
    return rotate(m, pairs, cosines, sines)


def rotate(m: Match, pairs: Pairs, cosines: ir.Value, sines: ir.Value) -> ir.Value:
    """Build the kernel for tables that have one number for each pair, and broadcast."""
    shape = m.shape(pairs.source)
    m.require(len(shape) in (3, 4), "the kernel takes rank 3 or 4")
    m.require(m.shape(cosines) == m.shape(sines), "the two tables differ in shape")
    source, *tables = (with_rank(m, v, len(shape)) for v in (pairs.source, cosines, sines))
    if len(shape) == 3:
        source, *tables = (m.op.Unsqueeze(v, axes=[2]) for v in (source, *tables))
    rows, outer, inner, _ = m.shape(tables[0], rank=4)
    # The tables vary along the tokens. If they do not, there is one token, or no fixed number.
    _, former, latter, _ = m.shape(source)
    may_be_tokens = not isinstance(latter, int) or (latter == 1 and isinstance(former, int))
    heads_first = inner != 1 or (outer == 1 and may_be_tokens)
    columns, by_head = (inner, outer) if heads_first else (outer, inner)
    m.require(by_head == 1, "the tables differ from head to head")
    if not heads_first:
        source = transpose(m, source, (0, 2, 1, 3))
    batch, heads, tokens, width = m.shape(source)
    heads, width = m.fixed(heads, "number of heads"), m.fixed(width, "head size")
    m.require(rows in (1, batch) and columns in (1, tokens), "a table may not fit the tokens")
    half = pairs.width // 2
    tables = [expand(m, reshape(m, t, (rows, columns, half)), (rows, tokens, half)) for t in tables]
    tables = [reshape(m, table, (rows * tokens, half)) for table in tables]
    # The kernel wants a table with at least as many rows as tokens, which an empty batch lacks.
    as_one_sequence = rows != 1 and not m.sizes.positive(batch)
    is_free = tokens == 1 or not heads_first or _was_transposed(m, pairs.source)
    joined = as_one_sequence or is_free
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
    return bool(count_transposes(view_chain(value, (*VIEWS, *NORMS, "Slice", "Split"))[1]))


@lowering(any_op("RotaryEmbedding"))
def standard_rotary_lowering(m: Match) -> Replacement:
    """Replaces the RotaryEmbedding of opset 23 by the runtime's own, which older releases also
    have."""
    node = m.site()
    source, *tables = map(node.value, ("X", "cos_cache", "sin_cache"))
    if (positions := node.operand("position_ids")) is not None:
        tables = [m.op.Gather(table, positions) for table in tables]
    flat = len(m.shape(source)) == 3
    if flat:
        source = split_heads(m, source, node.count("num_heads"))
    width = m.fixed(node.attribute("rotary_embedding_dim") or m.shape(source)[-1], "head size")
    m.require(m.shape(tables[0])[2:] == (width // 2,), "a table may not span the pairs")
    pairs = Pairs(source, width, attribute(m.root, "interleaved") == 1)
    result = rotate(m, pairs, *(m.op.Unsqueeze(table, axes=[1]) for table in tables))
    return join_heads(m, result) if flat else result
