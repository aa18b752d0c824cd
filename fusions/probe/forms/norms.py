"""Normalizations."""

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft, Twist
from fusions.probe.forms.table import form
from fusions.providers.hazard import fused


def _shortest_row(d: Draft) -> int:
    """Among many short rows there is one whose deviation is mostly rounding."""
    return 7 if d.twist is Twist.MANY_ROWS else 3


def _epsilon(d: Draft) -> float | None:
    return d.dice.pick(1e-5, None, 0.25)


@form("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization", variety=3)
def _layer_norm(d: Draft) -> Case:
    shape = [*d.shape(d.rank(0, 4), 60), d.length(least=_shortest_row(d))]
    axis = d.dice.pick(-1, -1, d.dice.between(0, len(shape) - 1))
    affine = d.broadcast_to(shape[axis:]) if d.dice.chance(0.1) else shape[axis:]
    has_statistics = d.op == "LayerNormalization" and d.dice.chance(0.15)
    return d.node(
        d.data(shape, large=d.dice.pick(300, 8000)),
        d.weight(affine),
        B=d.weight(affine) if d.dice.chance() else None,
        outputs=[True, has_statistics and d.dice.chance(), has_statistics],
        axis=axis,
        epsilon=_epsilon(d),
    )


@form(fused("SkipLayerNormalization"), fused("SkipSimplifiedLayerNormalization"), variety=4)
def _skip_norm(d: Draft) -> Case:
    rows, width = d.rows(33), d.length(least=_shortest_row(d))
    shape = d.dice.pick([d.length(3), rows, width], [rows, width])
    skip = d.dice.pick(shape, shape, shape, [1, *shape[1:]], shape[1:]) if len(shape) > 2 else shape
    large = d.dice.pick(300, 4000)
    return d.node(
        d.data(shape, large=large),
        d.data(skip, large=large),
        d.weight([width]),
        beta=d.weight([width]) if d.dice.chance() else None,
        bias=d.weight([width]) if d.dice.chance() else None,
        outputs=[True, False, False, d.dice.chance()],
        epsilon=_epsilon(d),
    )


@form("BatchNormalization", variety=2)
def _batch_norm(d: Draft) -> Case:
    channels = d.length(65)
    shape = [d.rows(3), channels, *(d.length(9) for _ in range(d.rank(0, 3)))]
    affine = (d.weight([channels]) for _ in range(3))
    return d.node(
        d.data(shape, large=300), *affine, d.weight([channels], 0.5, 2), epsilon=_epsilon(d)
    )


@form("InstanceNormalization", variety=3)
def _instance_norm(d: Draft) -> Case:
    channels = d.length(33)
    image = [d.length(65, least=3), *(d.length(9) for _ in range(d.rank(0, 2)))]
    data = d.data([d.rows(3), channels, *image], large=d.dice.pick(300, 8000))
    return d.node(data, d.weight([channels]), d.weight([channels]), epsilon=_epsilon(d))


@form("LpNormalization")
def _lp_norm(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    return d.node(d.data(shape, large=300), axis=d.axis(len(shape)), p=d.dice.pick(None, 1))


@form(fused("GroupNorm"), fused("SkipGroupNorm"))
def _group_norm(d: Draft) -> Case:
    groups, each, activation = d.length(8), d.length(17), d.dice.between(0, 1)
    shape = [d.length(3), d.length(9, least=3), d.length(9), groups * each]
    has_skip = d.op == "SkipGroupNorm"
    truth = f"""total = {"Add(X, skip)" if has_skip else "Identity(X)"}
        wide = Cast <to = 1> (total)
        grouped = Constant <value = int64[4] {{0, -1, {groups}, {each}}}> ()
        split = Reshape(wide, grouped)
        turned = Transpose <perm = [0, 2, 1, 3]> (split)
        normal = MeanVarianceNormalization <axes = [2, 3]> (turned)
        back = Transpose <perm = [0, 2, 1, 3]> (normal)
        shape = Shape(X)
        joined = Reshape(back, shape)
        scaled = Mul(joined, gamma)
        shifted = Add(scaled, beta)
        active = {"com.microsoft.QuickGelu <alpha = 1.0>" if activation else "Identity"} (shifted)
        Y = Cast <to = {int(d.dtype)}> (active)"""
    return d.node(
        d.data(shape, large=300),
        *(d.weight(shape[-1:], dtype=Type.FLOAT) for _ in range(2)),
        skip=d.data(d.dice.pick(shape, [shape[0], 1, 1, shape[3]])),
        groups=groups,
        activation=activation,
        epsilon=1e-9,
        truth=truth,
    )


@form(fused("GatedRMSNorm"))
def _gated_norm(d: Draft) -> Case:
    width = d.length(257, least=3)
    shape = [*d.shape(d.rank(1, 2), 40), width * d.length(3)]
    operands = d.data(shape, large=300), d.weight([width]), d.data(shape)
    return d.node(*operands, activation=d.dice.maybe("sigmoid"), epsilon=_epsilon(d))


@form(fused("BranchwiseRMSNorm"))
def _branchwise_norm(d: Draft) -> Case:
    branches, width = d.length(5), d.length(257, least=3)
    scale = d.weight(d.dice.pick([width], [branches, width], [branches * width]))
    is_flat = d.dice.chance()
    shape = [d.rows(), *([branches * width] if is_flat else [branches, width])]
    count = branches if is_flat else None
    return d.node(d.data(shape, large=300), d.dice.maybe(scale), num_branches=count)


@form(fused("HyperConnectionPreMix"), fused("HyperConnectionPostMix"))
def _mix(d: Draft) -> Case:
    rows, branches, width = d.rows(), d.length(5), d.length(257)
    streams = d.data([rows, branches, width])
    gates = d.data(d.dice.pick([rows, branches], [rows, branches, 1], [rows, branches, width]))
    if d.op == "HyperConnectionPreMix":
        return d.node(streams, gates, reduction_scale=d.dice.maybe(0.5))
    matrix = d.dice.maybe(d.data([rows, branches, branches]))
    return d.node(streams, d.data([rows, width]), gates, matrix)


@form(fused("EngramGate"))
def _engram_gate(d: Draft) -> Case:
    tokens, branches, width = [d.length(3), d.rows()], d.length(4), d.length(129, least=3)
    has_norm = d.dice.chance()
    return d.node(
        *(d.data([*tokens, branches, width]) for _ in range(2)),
        d.data([*tokens, width]),
        *(d.weight([branches, width]) for _ in range(2 + has_norm)),
        outputs=1 + has_norm,
    )
