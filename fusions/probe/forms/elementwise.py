"""Operators under which each element depends on one element of each operand."""

from fusions.analysis.operators import COMPARISONS
from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft
from fusions.probe.forms.table import form
from fusions.providers.hazard import fused

_DOMAINS: dict[str, tuple[float, float, float]] = {
    **dict.fromkeys(("Abs", "Neg", "Ceil", "Floor", "Relu", "Not", "Identity"), (-2, 2, 30_000)),
    **dict.fromkeys(("Sign", "Round", "Softsign", "IsNaN", "IsInf"), (-2, 2, 30_000)),
    **dict.fromkeys(("Tanh", "Sigmoid", "Erf", "Softplus", "HardSwish", "Atan"), (-2, 2, 300)),
    **dict.fromkeys(("Log", "Sqrt", "Reciprocal"), (0.1, 3, 3000)),
    **dict.fromkeys(("Asin", "Acos", "Atanh"), (-0.95, 0.95, 1)),
    **dict.fromkeys(("Exp", "Sinh", "Cosh"), (-2, 2, 5)),
    **dict.fromkeys(("Sin", "Cos"), (-3, 3, 10)),
    "Tan": (-1.4, 1.4, 1),
    "Asinh": (-2, 2, 300),
    "Acosh": (1.1, 4, 300),
}
"""The least and the greatest operand, and by how much large values exceed those."""


@form(*_DOMAINS, variety=0.4)
def _unary(d: Draft) -> Case:
    low, high, large = _DOMAINS[d.op]
    return d.node(d.data(d.shape(d.rank()), low, high, large=large))


@form("Elu", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Gelu", variety=0.6)
@form(*map(fused, ("Gelu", "QuickGelu", "ScaledSiLU")), variety=0.6)
def _activation(d: Draft) -> Case:
    return d.node(
        d.data(d.shape(d.rank()), -3, 3, large=d.dice.pick(10, 300, 10_000)),
        alpha=d.dice.pick(None, 0.25, 1.0, 1.5),
        beta=d.dice.maybe(0.25),
        approximate=d.dice.maybe("tanh"),
        scale=d.dice.maybe(0.75),
    )


@form(fused("BiasGelu"), fused("FastGelu"))
def _biased_activation(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    bias = d.weight(shape[-1:]) if d.op == "BiasGelu" or d.dice.chance() else None
    return d.node(d.data(shape, -3, 3, large=d.dice.pick(10, 300)), bias)


@form("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "PRelu", *COMPARISONS)
def _binary(d: Draft) -> Case:
    shape = d.shape(d.rank())
    first = shape if d.op == "PRelu" else d.broadcast_to(shape)
    low, large = 0.25 if d.op == "Div" else -2, 100 if d.is_float else 5000
    right = d.data(d.broadcast_to(shape), low, 2, large=1 if d.op == "Div" else large)
    return d.node(d.data(first, large=large), right)


@form("Pow", variety=2)
def _power(d: Draft) -> Case:
    shape = d.shape(d.rank())
    kind = d.dice.pick(d.dtype, Type.FLOAT, Type.INT32) if d.opset >= 12 else d.dtype
    if d.is_float and kind.is_floating_point() and d.dice.chance():
        exponent = d.data(d.broadcast_to(shape), dtype=kind)
        return d.node(d.data(d.broadcast_to(shape), 0.25, 3), exponent)
    whole = d.dice.pick(2, 3, 1, 0, 5, *([-1, -2] if d.is_float else []))
    exponent = d.given(whole, kind, is_constant=not d.dice.chance(0.3))
    return d.node(d.data(shape, *((-3, -0.5) if whole < 0 else (-2, 2)), large=3), exponent)


@form("Min", "Max")
def _variadic(d: Draft) -> Case:
    shape = d.shape(d.rank(), 2000)
    count = d.dice.pick(2, 1, 3, 4, 9, 18)
    return d.node(*(d.data(d.broadcast_to(shape), large=10_000) for _ in range(count)))


@form("Where", variety=2)
def _where(d: Draft) -> Case:
    shape = d.shape(d.rank())
    condition = d.data(d.broadcast_to(shape), dtype=Type.BOOL)
    return d.node(condition, *(d.data(d.broadcast_to(shape), large=10_000) for _ in range(2)))


@form("Clip")
def _clip(d: Draft) -> Case:
    low, high = d.dice.pick((0, 1), (1, 6), (3, 2))
    kind = float if d.is_float else int
    least, most = (d.dice.maybe(kind(each), 0.7) for each in (low, high))
    return d.node(d.data(d.shape(d.rank()), large=10_000), min=least, max=most)


@form("Cast", variety=2)
def _cast(d: Draft) -> Case:
    """A float that the new type cannot hold has no defined result."""
    targets = [Type.FLOAT, Type.INT32, Type.BOOL, Type.INT64, Type.UINT32, Type.UINT8]
    to = d.dice.among([*targets, d.dtype] if d.dtype == Type.FLOAT16 else targets)
    low = 0 if d.is_float and to in (Type.UINT32, Type.UINT8) else -5
    large = 40 if d.is_float and to == Type.UINT8 else 10_000
    return d.node(d.data(d.shape(d.rank()), low, 5, large=large), to=int(to))


@form(fused("BiasAdd"))
def _bias_add(d: Draft) -> Case:
    shape = [d.rows(3), d.length(33), d.dice.pick(320, 8, 6, 640)]
    truth = "biased = Add(X, bias)\nY = Add(biased, skip)"
    return d.node(d.data(shape), d.weight(shape[-1:]), d.data(shape), truth=truth)


@form(fused("BiasSplitGelu"))
def _bias_split_gelu(d: Draft) -> Case:
    shape = [d.length(3), d.length(9), d.dice.pick(2560, 8, 16, 12, 6)]
    truth = """biased = Add(X, bias)
        halves = Constant <value = int64[2] {HALF, HALF}> ()
        left, right = Split <axis = 2> (biased, halves)
        gate = com.microsoft.Gelu(right)
        Y = Mul(left, gate)""".replace("HALF", str(shape[-1] // 2))
    return d.node(d.data(shape), d.weight(shape[-1:]), truth=truth)


@form(fused("GatedAdd"))
def _gated_add(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    return d.node(d.data(shape), d.data(shape), d.data([*shape[:-1], 1]))
