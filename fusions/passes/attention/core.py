"""Scaled dot-product attention, found by what its operands are.

Nothing here looks at how heads are split or merged. The rule converts to and from the layout
of the internal operator, and `ViewMerging` cancels that against whatever the model does.
"""

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Shape
from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import layout_of, view_chain
from fusions.graph import Type, kind, operands
from fusions.passes.attention import kernels
from fusions.passes.attention.heads import join_heads
from fusions.passes.attention.operator import Attention
from fusions.passes.attention.scores import Scores, Step, trace, unscaled
from fusions.passes.attention.softmax import require_last_axis
from fusions.rewrite import Match, Replacement, any_op, op, var
from fusions.rewrite.reshaping import expand, reshape, swap_last_two, transpose, with_rank

_LARGEST_HEAD = 512

weights, values = any_op("Softmax", "Cast", "Mul", *RESHAPES), var()
attended = op.MatMul(weights, values)


def recognize(m: Match) -> Replacement:
    found = _softmax_behind(m, m[weights])
    if found is None:
        return None
    softmax, after = found
    if len(m.shape(m[values])) < 2 or len(m.shape(m.output)) < 2:
        return None
    require_last_axis(m, softmax)
    product, steps = m.need(
        trace(operands(softmax)[0]),
        "the scores are not a product of queries and keys with only a scale and masks applied",
    )
    m.include(softmax, product, *(node for node, _ in after))
    query, keys = operands(product)
    m.require(min(len(m.shape(query)), len(m.shape(keys))) >= 2, "an operand is a vector")
    *outer, queries, size = m.shape(query)
    lead = _batch_and_heads(m, query, steps)
    batch, heads = lead
    length, width = m.shape(m[values])[-2:]
    heads = m.fixed(heads, "number of heads")
    size, width = m.fixed(size, "head size"), m.fixed(width, "head size")
    usual = heads and min(size, width) > 0 and max(size, width) <= _LARGEST_HEAD
    m.require(usual, f"the kernels take heads of 1 to {_LARGEST_HEAD} elements")
    m.require(m.shape(keys)[-1] == length, "keys and values may differ in number")
    m.require(m.shape(product.outputs[0])[:-2] == tuple(outer), "the keys may widen the batch")
    m.require(m.shape(m.output)[-2] == queries, "the weights are reshaped across queries")

    dtype = _working_type(m, product, steps)
    scores = Scores(m, lead, dtype)
    for step in steps:
        scores.apply(*step)
    (query, query_scale), (keys, key_scale) = unscaled(m, query), unscaled(m, keys)
    query = join_heads(m, reshape(m, m.cast(query, dtype), (*lead, queries, size)))
    if dtype == Type.FLOAT16 and query_scale * key_scale != 1:
        # The model scales first so that the products do not overflow, and so do we.
        query = m.op.Mul(query, query_scale * key_scale)
    else:
        scores.scale *= query_scale * key_scale
    keys = _per_head(m, swap_last_two(m, m.cast(keys, dtype)), tuple(outer), lead)
    held = _per_head(m, m.cast(m[values], dtype), m.shape(m[weights])[:-2], lead)
    attention = Attention(query, keys, held, heads, scores.scale, scores.bias)
    kernels.fused(m, attention)  # Where no kernel would take it, the model's own spelling stays.
    result = attention.build(m)[0]
    result = reshape(m, _times_row_factors(m, result, after, lead), (batch, queries, heads, width))
    result = reshape(m, transpose(m, result, (0, 2, 1, 3)), m.shape(m.output))
    return m.cast(result, m.dtype(m.output))


def _softmax_behind(m: Match, value: ir.Value, depth: int = 5) -> tuple[ir.Node, list[Step]] | None:
    """Look through casts, reshapes and factors that are the same for all keys."""
    node = value.producer()
    if node is None or not depth:
        return None
    if kind(node) == "Softmax":
        return node, []
    routes = (0, 1) if kind(node) == "Mul" else (0,) if kind(node) in ("Cast", *RESHAPES) else ()
    for index in routes:
        if found := _softmax_behind(m, operands(node)[index], depth - 1):
            before, after = m.shape(node.inputs[index]), m.shape(value)
            same = before == after or (kind(node) in RESHAPES and before[-2:] == after[-2:])
            m.require(same, "the weights change shape after the Softmax")
            m.require(m.dtype(value) in (Type.FLOAT, Type.FLOAT16), "the weights are not floats")
            return found[0], [*found[1], (node, index)]
    return None


def _batch_and_heads(m: Match, query: ir.Value, steps: list[Step]) -> Shape:
    """Factor the leading axes. Any factoring is right; the model's own needs no transposes."""
    outer = m.shape(query)[:-2]
    if len(outer) >= 2:
        return outer[0], dims.product(outer[1:])
    total = dims.product(outer)
    for shape in (m.shape(node.outputs[0]) for node, _ in steps):
        if len(shape) == 4 and isinstance(shape[1], int) and dims.product(shape[:2]) == total:
            return shape[:2]
    chain = view_chain(query)[1]
    layout = layout_of(chain, m.facts) if chain and outer else None
    if layout and (split := layout.split_like(m.shape(query))) and split[1][0]:
        last = split[1][0][-1]
        heads = split[0].factors[last]
        if last and isinstance(heads, int):
            return dims.divide(total, heads) or 1, heads
    return total, 1


def _working_type(m: Match, product: ir.Node, steps: list[Step]) -> Type:
    """Return the widest type that takes part. Softmax itself runs in fp32 in every kernel."""
    arithmetic = [product, m.root, *(node for node, _ in steps if kind(node) != "Cast")]
    types = {m.dtype(node.outputs[0]) for node in arithmetic}
    passed = {m.dtype(node.outputs[0]) for node, _ in steps}
    m.require(types | passed <= {Type.FLOAT, Type.FLOAT16}, "the kernel takes only fp32 and fp16")
    m.require(Type.FLOAT16 in types or Type.FLOAT16 not in passed, "the scores are rounded to fp16")
    return Type.FLOAT if Type.FLOAT in types else Type.FLOAT16


def _per_head(m: Match, value: ir.Value, outer: Shape, lead: Shape) -> ir.Value:
    """Give keys or values the batch and heads that the MatMul broadcasts them to."""
    own, matrix = m.shape(value)[:-2], m.shape(value)[-2:]
    fits = len(own) <= len(outer) and all(a in (1, b) for a, b in zip(own[::-1], outer[::-1]))
    m.require(fits, "keys or values may have a larger batch than the queries")
    return reshape(m, expand(m, value, (*outer, *matrix)), (*lead, *matrix))


def _times_row_factors(m: Match, result: ir.Value, after: list[Step], lead: Shape) -> ir.Value:
    """Apply to the result, of shape [batch, queries, heads * size], what scaled whole rows."""
    for node, index in after:
        if kind(node) != "Mul":
            continue
        full = m.shape(node.outputs[0])
        factor = with_rank(m, m.cast(operands(node)[1 - index], m.dtype(result)), len(full))
        m.require(m.shape(factor)[-1] == 1, "the weights are multiplied key by key")
        if full[:-2] != lead:
            factor = reshape(m, expand(m, factor, (*full[:-1], 1)), (*lead, full[-2], 1))
        batch, heads, rows, _ = m.shape(factor)
        if heads == 1:
            result = m.op.Mul(result, reshape(m, factor, (batch, rows, 1)))
        else:
            shape = m.shape(result)
            by_head = reshape(m, result, (*shape[:2], lead[1], m.shape(m[values])[-1]))
            result = reshape(m, m.op.Mul(by_head, transpose(m, factor, (0, 2, 1, 3))), shape)
    return result
