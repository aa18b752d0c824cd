from fusions.graph import Type, attribute, is_used, operands, sole_reader
from fusions.passes.operands import is_row, row
from fusions.passes.repair.mending import mended
from fusions.providers.hazard import Answer, Way
from fusions.rewrite import Match, Replacement, op, rule, var
from fusions.rewrite.safety import refusal_for

x, skip, bias = var(), var(), var()
total = x + skip + bias | x + skip

_NO_GAIN = (Way.FULL_OPERANDS, Way.IN_FP32, Way.FORMULA)


@rule(op.LayerNormalization(total, ...))
def skip_layer_norm_fusion(m: Match) -> Replacement:
    """Joins a residual addition, any bias, and the LayerNormalization after them into one
    SkipLayerNormalization, which also gives the sum if something else reads it."""
    return _fused(m)


@rule(op.SimplifiedLayerNormalization(total, ...) | op.RMSNormalization(total, ...))
def skip_rms_norm_fusion(m: Match) -> Replacement:
    """Joins a residual addition, any bias, and the RMS normalization after them into one
    SkipSimplifiedLayerNormalization."""
    return _fused(m)


def _fused(m: Match) -> Replacement:
    shape = m.shape(m[total])
    if bias in m and not is_row(m, m[bias], m[x]):
        return None
    if min(len(m.shape(m[x])), len(m.shape(m[skip]))) < 2:
        return None  # It is a bias, and no residual.
    if m.shape(m[x]) != shape and m.shape(m[skip]) == shape:
        return None  # The match with the two swapped decides.
    m.require(len(shape) in (2, 3), f"the kernel takes rank 2 or 3, not {len(shape)}")
    m.require(
        m.shape(m[x]) == shape and m.shape(m[skip]) in (shape, (1, *shape[-2:]), shape[-2:]),
        "an operand of the sum may be broadcast in a way that the kernel does not take",
    )
    m.require(m.site().axis(-1, len(shape)) == len(shape) - 1, "the norm has several axes")
    m.require(not any(map(is_used, m.root.outputs[1:])), "the norm's statistics are read")
    affine = operands(m.root)[1:]
    m.require({m.dtype(v) for v in affine} == {m.dtype(m[x])}, "the scale has another type")
    m.require(attribute(m.root, "stash_type", 1) == Type.FLOAT, "it does not accumulate in fp32")
    if bias in m and m.dtype(m[x]) == Type.FLOAT16:  # The kernel adds the bias last.
        m.require(m.ranges().within(m[bias], -16, 16), "in another order the sum might overflow")
    centred = m.root.op_type == "LayerNormalization"
    scale, *shift = (row(m, value, m[x]) for value in affine)
    reused = sole_reader(m[total]) is None
    outputs = m.emit(
        "SkipLayerNormalization" if centred else "SkipSimplifiedLayerNormalization",
        m[x],
        m[skip],
        scale,
        *shift,
        bias=row(m, m[bias], m[x]) if bias in m else None,
        domain="com.microsoft",
        outputs=[True, False, False, True] if reused else 1,
        epsilon=attribute(m.root, "epsilon", 1e-5),
    )
    for each in m.hazards(m.built[-1]):
        if each.answer is Answer.YES and each.hazard.ways == (Way.IN_FP32,):
            raise refusal_for(m, each)  # The repair would cost more than the fusion saves.
    normalized, summed = mended(m, [outputs[0], outputs[-1]], without=_NO_GAIN)
    return {m.output: normalized, m[total]: summed} if reused else normalized
