"""Output shapes of the operators whose dimensions we follow symbolically."""

import math
from collections.abc import Callable
from functools import partial

from fusions.analysis import dims
from fusions.analysis.axes import reduced_axes
from fusions.analysis.dims import Dim, Shape, Unknowable
from fusions.analysis.fact import Site, normalize, paired, register
from fusions.analysis.operators import ATTENTION, BROADCASTS, NORMS, REDUCTIONS, UNARY
from fusions.analysis.sizes import LONGEST, Sizes
from fusions.analysis.windows import WINDOW_RULES
from fusions.graph import Type, array, attribute, producer, scalar

SHAPE_RULES: dict[str, Callable[[Site], Shape | list[Shape | None]]] = dict(WINDOW_RULES)
"""A rule returns the first output's shape, or a list for several outputs."""

_rule = partial(register, SHAPE_RULES)


def _fused(*names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names]


@_rule(*UNARY, *NORMS, "Softmax", "LogSoftmax", "Clip", "CumSum", "Trilu", "RotaryEmbedding")
@_rule(*_fused("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "RotaryEmbedding", "GroupNorm"))
@_rule(*_fused("QuantizeLinear", "DequantizeLinear"), "GroupNormalization")
def _same(site: Site) -> Shape:
    return site.shape()


@_rule(*BROADCASTS)
def _broadcast(site: Site) -> Shape:
    if site.attribute("broadcast"):
        raise Unknowable
    return site.sizes.broadcast_shapes([site.shape(index) for index in site.present()])


@_rule("Shape")
def _shape(site: Site) -> Shape:
    if site.facts[0] is None or site.facts[0].shape is None:
        return (site.unknown(0),)
    return (len(site.shape()[site.attribute("start") : site.attribute("end")]),)


def _target(site: Site, index: int) -> list[Dim | None]:
    """Return a shape that is given as an input: its elements, or at least how many it has."""
    fact = site.fact(index)
    if fact is not None and fact.items is not None:
        return list(fact.items)
    count = dims.static(site.shape(index))
    if count is None or len(count) != 1 or count[0] > 64:
        raise Unknowable
    return [None] * count[0]


@_rule("ConstantOfShape")
def _constant_of_shape(site: Site) -> Shape:
    return site.named(_target(site, 0))


@_rule("Expand")
def _expand(site: Site) -> Shape:
    source, target = site.shape(), _target(site, 1)
    rank = max(len(source), len(target))
    padded: list[Dim | None] = [*[1] * (rank - len(target)), *target]
    merged = [
        (have if site.sizes.bounds(have)[0] > 1 else None)
        if want is None
        else site.sizes.broadcast(have, want)
        for have, want in zip((*[1] * (rank - len(source)), *source), padded)
    ]
    return site.named(merged)


@_rule("Tile")
def _tile(site: Site) -> Shape:
    return tuple(dim * count for dim, count in paired(site.shape(), site.items("repeats")))


@_rule("Reshape")
def _reshape(site: Site) -> Shape:
    source = None if site.facts[0] is None else site.facts[0].shape
    allowzero = bool(site.attribute("allowzero"))
    return site.named(_reshaped(site.sizes, source, _target(site, 1), allowzero))


def _reshaped(
    sizes: Sizes, source: Shape | None, target: list[Dim | None], allowzero: bool
) -> list[Dim | None]:
    """Return what Reshape makes of a target, in which 0 copies a length and -1 infers one."""
    shape: list[Dim | None] = []
    for axis, dim in enumerate(target):
        if dim is None or sizes.bounds(dim)[0] < 0:
            shape.append(None)
        elif dim == 0 and not allowzero:
            shape.append(source[axis] if source is not None and axis < len(source) else None)
        else:
            shape.append(dim)
    # A computed 0 would copy a length instead. Unless that makes the run fail, we cannot tell.
    computed = {axis: dim for axis, dim in enumerate(shape) if dim == target[axis] and dim}
    doubtful = [
        axis
        for axis, dim in computed.items()
        if not (allowzero or sizes.positive(dim))
        and (source is None or (axis < len(source) and not vanishes_with(source[axis], dim)))
    ]
    if doubtful and (source is None or not _zero_would_fail(sizes, source, shape, doubtful)):
        lost = [axis for axis in doubtful if not sizes.assume_positive(computed[axis])]
        shape = [None if axis in lost else dim for axis, dim in enumerate(shape)]
    for axis, dim in enumerate(shape):
        # Nor can a length be inferred beside a 0, or be copied from beyond the source's rank.
        beyond = source is not None and axis >= len(source) and not allowzero
        if dim is not None and (-1 in target or axis in doubtful or beyond):
            sizes.learn(dim, low=1)
    rest = [dim for dim in shape if dim is not None]
    if source is not None and -1 in target and len(rest) == len(shape) - 1:
        shape[target.index(-1)] = dims.divide(dims.product(source), dims.product(rest))
    return shape


def vanishes_with(length: Dim, other: Dim) -> bool:
    """Return whether `length` is 0 whenever `other` is."""
    return dims.divide(length * math.gcd(*dims.terms(other).values()), other) is not None


def _zero_would_fail(
    sizes: Sizes, source: Shape, shape: list[Dim | None], doubtful: list[int]
) -> bool:
    """Return whether a zero at a doubtful axis would turn no elements into some."""
    total = dims.product(source)
    return all(
        dim is not None
        and (
            vanishes_with(total, dim) and sizes.positive(source[axis])
            if axis in doubtful
            else sizes.positive(dim)
        )
        for axis, dim in enumerate(shape)
    )


@_rule("Flatten")
def _flatten(site: Site) -> Shape:
    shape, axis = site.shape(), site.attribute("axis", 1)
    return dims.product(shape[:axis]), dims.product(shape[axis:])


@_rule("Unsqueeze")
def _unsqueeze(site: Site) -> Shape:
    rest = iter(site.shape())
    rank = len(site.shape()) + len(site.numbers("axes") or ())
    axes = set(site.axes(rank) or ())
    if rank != len(site.shape()) + len(axes):
        raise Unknowable
    return tuple(1 if axis in axes else next(rest) for axis in range(rank))


@_rule("Squeeze")
def _squeeze(site: Site) -> Shape:
    shape = site.shape()
    if axes := site.axes(len(shape)):
        return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)
    if axes is not None or dims.static(shape) is None:
        raise Unknowable
    return tuple(dim for dim in shape if dim != 1)


@_rule("Transpose")
def _transpose(site: Site) -> Shape:
    shape = site.shape()
    perm = site.attribute("perm", range(len(shape))[::-1])
    if sorted(perm) != list(range(len(shape))):
        raise Unknowable
    return tuple(shape[axis] for axis in perm)


@_rule("Concat")
def _concat(site: Site) -> Shape:
    shapes = [site.shape(index) for index in site.present()]
    joined = site.axis(None, len(site.shape()))
    return tuple(
        sum(lengths) if axis == joined else _agreed(site, lengths, shapes, axis)
        for axis, lengths in enumerate(paired(*shapes))
    )


def _agreed(site: Site, lengths: Shape, shapes: list[Shape], axis: int) -> Dim:
    """Return the length that all inputs share. The runtime does not check those that are empty."""
    if len(set(lengths)) == 1:
        return lengths[0]
    full = [dim for dim, shape in zip(lengths, shapes) if all(map(site.sizes.positive, shape))]
    return min(full, key=lambda dim: not isinstance(dim, int)) if full else site.unknown(axis)


@_rule("Split")
def _split(site: Site) -> list[Shape | None]:
    shape, count = site.shape(), len(site.node.outputs)
    axis = site.axis(0, len(shape))
    lengths = site.argument("split")
    if not lengths:
        each = site.sizes.floordiv(shape[axis] + (count - 1), count)
        lengths = (*[each] * (count - 1), shape[axis] - each * (count - 1))
    return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]


@_rule("Gather")
def _gather(site: Site) -> Shape:
    shape = site.shape()
    axis = site.axis(0, len(shape))
    return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])


@_rule(*_fused("GatherBlockQuantized"))
def _gather_quantized(site: Site) -> Shape:
    shape = list(site.shape())
    axis = normalize(site.attribute("gather_axis", 0), len(shape))
    if site.dtype() == Type.UINT8:
        shape[-1] *= 8 // site.count("bits", 4)
    return (*shape[:axis], *site.shape(1), *shape[axis + 1 :])


def slice_bounds(site: Site) -> dict[int, tuple[Dim, Dim, int] | None]:
    """Return, for each sliced axis, its first index, length and step, where those are known."""
    shape = site.shape()
    try:
        axes = site.axes(len(shape))
    except Unknowable:
        return dict.fromkeys(range(len(shape)))
    try:
        starts, ends, steps = site.argument("starts"), site.argument("ends"), site.numbers("steps")
    except Unknowable:
        return dict.fromkeys(range(len(shape)) if axes is None else axes)
    if starts is None or ends is None:
        raise Unknowable
    axes = axes or [normalize(axis, len(shape)) for axis in range(len(starts))]
    spans = paired(axes, starts, ends, steps or [1] * len(starts))
    return {axis: _span(site.sizes, shape[axis], a, b, step) for axis, a, b, step in spans}


def _span(
    sizes: Sizes, length: Dim, start: Dim, end: Dim, step: int
) -> tuple[Dim, Dim, int] | None:
    if step <= 0:
        if not (
            step and isinstance(length, int) and isinstance(start, int) and isinstance(end, int)
        ):
            return None
        if end >= LONGEST or start < -length:  # The runtime departs from Python here.
            return None
        taken = range(length)[start:end:step]
        return taken.start, len(taken), step

    def clamp(index: Dim) -> Dim | None:
        low, high = sizes.bounds(index)
        if low >= LONGEST:
            return length
        if low >= 0:
            return sizes.minimum(index, length)
        if high <= -LONGEST:
            return 0
        return sizes.maximum(index + length, 0) if high < 0 else None

    first, last = 0 if start + length == 0 else clamp(start), clamp(end)
    if first is None or last is None:
        return None
    return first, sizes.floordiv(sizes.maximum(last - first, 0) + (step - 1), step), step


@_rule("Slice")
def _slice(site: Site) -> Shape:
    shape: list[Dim | None] = list(site.shape())
    for axis, span in slice_bounds(site).items():
        shape[axis] = span and span[1]
    return site.named(shape)


@_rule("TopK")
def _top(site: Site) -> list[Shape | None]:
    shape: list[Dim | None] = list(site.shape())
    count = _target(site, 1) if site.has("K") else [site.count("k")]
    ((_, shape[site.axis(-1, len(shape))]),) = paired([0], count)
    return [site.named(shape)] * 2


@_rule("Compress")
def _compress(site: Site) -> Shape:
    if site.attribute("axis") is None:
        return (site.unknown(0),)
    shape: list[Dim | None] = list(site.shape())
    axis, condition = site.axis(None, len(shape)), site.value("condition")
    filling = producer(condition, "ConstantOfShape")
    flags = array(condition) if filling is None else attribute(filling, "value").numpy()
    keeps_all = flags is not None and flags.all() and site.shape("condition") == (shape[axis],)
    return site.named([n if keeps_all or at != axis else None for at, n in enumerate(shape)])


@_rule("Range")
def _range(site: Site) -> Shape:
    try:
        start, end, step = (_whole_number(site, name) for name in ("start", "limit", "delta"))
    except Unknowable:
        return (site.unknown(0),)
    if not isinstance(step, int) or step == 0:
        return (site.unknown(0),)
    distance = site.sizes.maximum(end - start if step > 0 else start - end, 0)
    return (site.sizes.floordiv(distance + (abs(step) - 1), abs(step)),)


def _whole_number(site: Site, name: str) -> Dim:
    fact, number = site.fact(name), scalar(site.operand(name))
    if number is not None and number.is_integer() and abs(number) < 2**20:
        return int(number)
    is_whole = fact is not None and fact.detour is not None and fact.detour.denominator == 1
    found = fact.detour.whole(site.sizes) if is_whole and fact and fact.detour else site.items(name)
    ((_, only),) = paired([0], found)
    whole: Dim = only
    return whole


@_rule("Pad")
def _pad(site: Site) -> Shape:
    shape = list(site.shape())
    try:
        pads, axes = site.argument("pads") or (), site.axes(len(shape)) or range(len(shape))
    except Unknowable:
        return site.named([None] * len(shape))
    for axis, before, after in paired(axes, pads[: len(axes)], pads[len(axes) :]):
        shape[axis] += before + after
    return tuple(shape)


@_rule(*REDUCTIONS)
def _reduce(site: Site) -> Shape:
    shape, axes = site.shape(), reduced_axes(site)
    if site.flag("keepdims", default=True):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


@_rule("MatMul", "MatMulInteger")
def _matmul(site: Site) -> Shape:
    left, right = site.shape(0), site.shape(1)
    batch = site.sizes.broadcast_shapes([left[:-2], right[:-2]])
    return (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))


@_rule(*_fused("MatMulNBits", "MatMulBnb4"))
def _matmul_quantized(site: Site) -> Shape:
    if not site.attribute("transB", 1):
        raise Unknowable
    return (*site.shape()[:-1], site.count("N"))


@_rule(*_fused("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def _skip_norm(site: Site) -> list[Shape | None]:
    return [site.shape(), None, None, site.shape()]


@_rule(*_fused("EmbedLayerNormalization"))
def _embed_norm(site: Site) -> list[Shape | None]:
    shape = (*site.shape("input_ids"), site.length("word_embedding", -1))
    return [shape, shape[:1], shape]


@_rule(*_fused("Attention"))
def _packed_attention(site: Site) -> Shape:
    widths = site.attribute("qkv_hidden_sizes") or [dims.divide(site.length("weights", 1), 3)]
    return site.named([*site.shape("input", 3)[:2], widths[-1]])


@_rule(*_fused("MultiHeadAttention"))
def _multi_head_attention(site: Site) -> list[Shape | None]:
    (batch, length, _), values = site.shape("query", 3), site.shape("value")
    shapes: list[Shape | None] = [
        (batch, length, dims.product(values[1::2] if len(values) == 4 else values[2:]))
    ]
    if not site.has("past_key"):
        return [*shapes, None, None, (batch, site.count("num_heads"), length, values[-2])]
    if site.has("past_sequence_length") or len(values) != 3 or not site.result("present_value"):
        return shapes
    for _, heads, past, size in (site.shape("past_key", 4), site.shape("past_value", 4)):
        shapes.append((batch, heads, past + values[1], size))
    return [*shapes, (batch, site.count("num_heads"), length, past + values[1])]


def group_head_size(site: Site) -> int:
    parts = site.count("num_heads") + (0 if site.has("key") else 2 * site.count("kv_num_heads"))
    return dims.number(dims.divide(site.length("query", 2), parts))


@_rule(*_fused("GroupQueryAttention"))
def _group_query_attention(site: Site) -> Shape:
    batch, tokens, width = site.shape("query", 3)
    if (past := site.fact("past_key")) and past.shape and len(past.shape) == 4:
        site.sizes.learn(past.shape[2] + tokens)  # The kernel counts its keys in 32 bits.
    if site.has("key"):
        return batch, tokens, width
    heads, groups = site.count("num_heads"), site.count("kv_num_heads")
    return site.named([batch, tokens, dims.divide(width * heads, heads + 2 * groups)])


@_rule(ATTENTION)
def _recognized_attention(site: Site) -> list[Shape | None]:
    batch, queries, _ = site.shape("query", 3)
    shapes: list[Shape | None] = [(batch, queries, site.count("heads") * site.length("value", 3))]
    for name in ("key", "value") if site.has("past_key") else ():
        _, groups, new, size = site.shape(name, 4)
        shapes.append((batch, groups, site.length(f"past_{name}", 2) + new, size))
    return shapes
