"""Operators that combine the elements along some axes."""

from fusions.analysis.operators import REDUCTIONS
from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft
from fusions.probe.forms.table import form

_RANGES = {"ReduceProd": (0.95, 1.05), "ReduceLogSum": (0.5, 3)}


@form(*REDUCTIONS, variety=2)
def _reduce(d: Draft) -> Case:
    shape = d.shape(d.rank())
    low, high = _RANGES.get(d.op, (-2, 2))
    if d.op == "ReduceProd" and not d.is_float:
        low, high = -0.25, 0.25
    large = 1 if d.op == "ReduceProd" else d.dice.pick(8, 60, 300)
    large = 5_000_000 if d.op in ("ReduceSum", "ReduceMax") and not d.is_float else large
    return d.node(
        d.data(shape, low, high, large=large if sum(shape) < 40 or d.is_float else 1),
        axes=d.axes(len(shape)) if shape and not d.dice.chance(0.15) else None,
        keepdims=d.dice.maybe(0),
        noop_with_empty_axes=d.dice.maybe(1, 0.15),
    )


@form("ArgMax", "ArgMin")
def _arg_extreme(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    return d.node(
        d.data(shape),
        axis=d.axis(len(shape)),
        keepdims=d.dice.maybe(0),
        select_last_index=d.dice.maybe(1),
    )


@form("Softmax", variety=3)
def _softmax(d: Draft) -> Case:
    shape = d.shape(d.rank(1))
    axis = d.axis(len(shape)) if len(shape) < 2 or d.dice.chance(0.8) else None
    return d.node(d.data(shape, large=d.dice.pick(10, 10_000)), axis=axis)


@form("CumSum", variety=2)
def _cumulative_sum(d: Draft) -> Case:
    """The kernel takes quadratic time, so the axis is short."""
    shape = [*d.shape(d.rank(0, 4), 60), d.length(257)]
    axis = d.dice.among(at for at, length in enumerate(shape) if length <= 257)
    kind = d.dice.pick(Type.INT64, Type.INT32)
    return d.node(
        d.data(shape, large=20),
        d.given(d.spelt(axis, len(shape)), kind),
        exclusive=d.dice.maybe(1),
        reverse=d.dice.maybe(1),
    )


@form("TopK", variety=2)
def _top(d: Draft) -> Case:
    shape = d.shape(d.rank(1, 4))
    axis = d.axis(len(shape))
    count = d.length(shape[axis]) if shape[axis] else 0
    return d.node(d.data(shape), outputs=2, K=[count], k=count, axis=axis, largest=d.dice.maybe(0))


@form("DFT")
def _fourier(d: Draft) -> Case:
    shape = [min(d.rows(3), 3), *(d.length(33) for _ in range(d.dice.between(1, 2)))]
    is_complex, axis = d.dice.chance(), d.dice.between(1, len(shape) - 1)
    inverse = d.dice.maybe(1)
    return d.node(
        d.data([*shape, 1 + is_complex]),
        dft_length=d.given(d.length(33), Type.INT64) if d.dice.chance(0.3) else None,
        axis=d.given(axis, Type.INT64) if d.opset >= 20 else axis,
        inverse=inverse,
        onesided=None if is_complex or inverse else d.dice.maybe(1),
    )
