"""Scaled dot-product attention, found by what its operands are.

Nothing here looks at how heads are split or merged. The rule converts to and from the layout
of the internal operator, and `ViewMerging` cancels that against whatever the model does.
"""

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Shape
from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import layout_of, view_chain
from fusions.graph import Type, operands, producer
from fusions.passes.attention import kernels
from fusions.passes.attention.heads import join_heads, split_heads
from fusions.passes.attention.operator import Attention
from fusions.passes.attention.scores import Scores, Step, by_head, steps_into, trace, unscaled
from fusions.passes.attention.softmax import require_last_axis, unshifted
from fusions.rewrite import Match, Refusal, Replacement, any_op, op, var
from fusions.rewrite.reshaping import expand, reshape, swap_last_two, transpose

_LARGEST_HEAD = 512
_LEAST_FP16_SCALE = 2**-10
_CAPPED = "the scores are soft-capped, which no kernel of a browser applies"
_NO_PRODUCT = "the scores are not a product of queries and keys with only a scale and masks applied"

weights, values = any_op("Softmax", "Cast", "Mul", *RESHAPES), var()
attended = op.MatMul(weights, values)


def recognize(m: Match) -> Replacement:
    found = _softmax_behind(m[weights])
    if found is None or len(m.shape(m[values])) < 2 or len(m.shape(m[weights])) < 2:
        return None
    softmax, after = found
    require_last_axis(m, softmax)
    if (traced := trace(masked := unshifted(m, operands(softmax)[0]))) is None:
        is_capped = trace(masked, also=("Tanh",)) is not None
        raise Refusal(_CAPPED if is_capped else _NO_PRODUCT)
    product, before = traced
    m.include(softmax, product, *(step.node for step in after))
    query, keys = operands(product)
    _require_plain_shapes(m, product, after)
    *outer, queries, size = m.shape(query)
    lead = _batch_and_heads(m, query, before)
    heads, dtype = m.fixed(lead[1], "number of heads"), _working_type(m, product, before, after)

    if not heads:
        return None
    scores = Scores(m, lead, dtype)
    for step in before:
        scores.apply(step)
    query, keys, scale = _without_scales(m, query, keys, dtype)
    query = join_heads(m, reshape(m, m.cast(query, dtype), (*lead, queries, size)))
    query = _times_row_factors(m, query, scores.row_factors, lead)
    if dtype == Type.FLOAT16 and scale != 1:
        # The model scales first so that the products do not overflow, and so do we.
        query, scale = m.op.Mul(query, scale), 1.0
    keys = _per_head(m, swap_last_two(m, m.cast(keys, dtype)), tuple(outer), lead)
    held = _per_head(m, m.cast(m[values], dtype), m.shape(m[weights])[:-2], lead)
    attention = Attention(query, keys, held, heads, scores.scale * scale, scores.bias)
    kernels.fused(m, attention)  # Where no kernel would take it, the model's own spelling stays.
    factors = [step for step in after if step.kind == "Mul"]
    result = _times_row_factors(m, attention.build(m)[0], factors, lead)
    result = reshape(m, split_heads(m, result, heads), m.shape(m.output))
    return m.cast(result, m.dtype(m.output))


def _softmax_behind(value: ir.Value, depth: int = 5) -> tuple[ir.Node, list[Step]] | None:
    """Look through casts, reshapes and factors."""
    if (softmax := producer(value, "Softmax")) is not None:
        return softmax, []
    for step in steps_into(value, "Mul", "Cast", *RESHAPES) if depth > 1 else ():
        if found := _softmax_behind(step.source, depth - 1):
            softmax, earlier = found
            return softmax, [*earlier, step]
    return None


def _require_plain_shapes(m: Match, product: ir.Node, after: list[Step]) -> None:
    query, keys, held = map(m.shape, (*operands(product), m[values]))
    m.require(min(len(query), len(keys)) >= 2, "an operand is a vector")
    sizes = [m.fixed(shape[-1], "head size") for shape in (query, held)]
    usual = all(0 < size <= _LARGEST_HEAD for size in sizes)
    m.require(usual, f"the kernels take heads of 1 to {_LARGEST_HEAD} elements")
    m.require(m.shape(product.outputs[0])[:-2] == query[:-2], "the keys may widen the batch")
    for step in after:
        old, new = m.shape(step.source), m.shape(step.result)
        same = old[-2:] == new[-2:] if step.kind in RESHAPES else old == new
        m.require(same, "the weights change shape after the Softmax")
        if step.kind == "Mul":
            by_row = m.shape(step.other)[-1:] in ((), (1,))
            m.require(by_row, "the weights are multiplied key by key")
    m.require(keys[-1] == held[-2], "keys and values may differ in number")


def _without_scales(
    m: Match, query: ir.Value, keys: ir.Value, dtype: Type
) -> tuple[ir.Value, ir.Value, float]:
    """Take out the constant factors, unless fp16 queries could not bear them both."""
    (plain_query, query_scale), (plain_keys, key_scale) = unscaled(m, query), unscaled(m, keys)
    scale = query_scale * key_scale
    if dtype == Type.FLOAT16 and not _LEAST_FP16_SCALE <= scale <= 1:
        return query, keys, 1.0
    return plain_query, plain_keys, scale


def _batch_and_heads(m: Match, query: ir.Value, steps: list[Step]) -> Shape:
    """Factor the leading axes. Any factoring is right; the model's own needs no transposes."""
    outer = m.shape(query)[:-2]
    if len(outer) >= 2:
        return outer[0], dims.product(outer[1:])
    total = dims.product(outer)
    for shape in (m.shape(step.result) for step in steps):
        if len(shape) == 4 and isinstance(shape[1], int) and dims.product(shape[:2]) == total:
            return shape[:2]
    chain = view_chain(query)[1]
    layout = layout_of(chain, m.facts) if chain and outer else None
    if layout and (split := layout.split_like(m.shape(query))):
        layout, (in_first_axis, *_) = split
        # The heads were moved into the batch, so they are its innermost factor.
        if in_first_axis and in_first_axis[-1] > 0:
            heads = layout.factors[in_first_axis[-1]]
            if isinstance(heads, int):
                return dims.divide(total, heads) or 1, heads
    return total, 1


def _working_type(m: Match, product: ir.Node, before: list[Step], after: list[Step]) -> Type:
    """Return the widest type that takes part. Softmax itself runs in fp32 in every kernel."""
    results = [product.outputs[0], *(s.result for s in before if s.kind != "Cast")]
    widened = producer(m[values], "Cast")  # Weighted means of fp16 values fit in fp16.
    computed = {*map(m.dtype, results), m.dtype(widened.inputs[0] if widened else m.output)}
    passed = {m.dtype(step.result) for step in before}
    every = computed | passed | {m.dtype(m.output)} | {m.dtype(step.result) for step in after}
    m.require(every <= {Type.FLOAT, Type.FLOAT16}, "the kernels take only fp32 and fp16")
    m.require(Type.FLOAT16 not in passed - computed, "the scores are rounded to fp16")
    return Type.FLOAT if Type.FLOAT in computed else Type.FLOAT16


def _per_head(m: Match, value: ir.Value, outer: Shape, lead: Shape) -> ir.Value:
    """Give keys or values the batch and heads that the MatMul broadcasts them to."""
    own, matrix = m.shape(value)[:-2], m.shape(value)[-2:]
    fits = len(own) <= len(outer) and all(a in (1, b) for a, b in zip(own[::-1], outer[::-1]))
    m.require(fits, "keys or values may have a larger batch than the queries")
    return reshape(m, expand(m, value, (*outer, *matrix)), (*lead, *matrix))


def _times_row_factors(m: Match, joined: ir.Value, steps: list[Step], lead: Shape) -> ir.Value:
    """Apply to a tensor of [batch, queries, heads * size] the steps that scaled whole rows."""
    shape = m.shape(joined)
    for step in steps:
        factor = by_head(m, m.cast(step.other, m.dtype(joined)), m.shape(step.result), lead)
        batch, heads, rows, _ = m.shape(factor)
        if heads == 1:
            joined = m.copy(step.node, joined, reshape(m, factor, (batch, rows, 1)))
        else:
            size = dims.divide(shape[-1], heads) or 1
            split = reshape(m, joined, (*shape[:2], heads, size))
            joined = reshape(m, m.copy(step.node, split, transpose(m, factor, (0, 2, 1, 3))), shape)
    return joined
