"""Run an integer or boolean operator in a type that the device has, where no value changes."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from fusions.analysis.dims import Dim
from fusions.analysis.fact import Fact
from fusions.analysis.operators import COMPARISONS, LOOKUPS, RESHAPES, SELECTIONS
from fusions.analysis.ranges import Ranges
from fusions.graph import INTEGERS, Type, array, kind, operands, producer, uses
from fusions.passes.lower.formulas import FORMULAS
from fusions.passes.repair.mending import mended
from fusions.rewrite import Match, Refusal
from fusions.rewrite.lengths import size
from fusions.rewrite.reshaping import reshape

LIMITS = {Type.INT32: 2**31, Type.FLOAT: 2**11}
"""Each type holds every integer from minus this up to one less than it. A float does so
even after a converter has made it fp16."""

_EXACT_IN_FLOAT = frozenset(
    {*SELECTIONS, *COMPARISONS, "Concat", "Where", "Min", "Max", "Clip", "Abs", "Neg", "Cast"}
    | {"GatherElements", "GatherND", "Trilu", "Pad", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"}
)
_EXACT_IN_INT32 = _EXACT_IN_FLOAT | {"Add", "Sub", "Mul", "Div", "Mod", "Range", "CumSum", "Sign"}
_EXACT_IN_INT32 |= {"ReduceSum"}


def attempts(m: Match, ranges: Ranges) -> Iterator[Sequence[ir.Value]]:
    """Yield ways to compute the root's outputs, the cheapest first."""
    formula = FORMULAS.get(kind(m.root))
    for inputs in _in_each_type(m, ranges):
        if inputs is not m.root.inputs:
            with contextlib.suppress(Refusal):
                outputs = m.copy_all(m.root, *inputs)
                yield mended(m, list(map(partial(_restored, m), outputs, m.root.outputs)))
        if formula is not None:
            with contextlib.suppress(Refusal):
                yield mended(m, [_restored(m, formula(m, *filter(None, inputs)), m.output)])


def _in_each_type(m: Match, ranges: Ranges) -> Iterator[Sequence[ir.Value | None]]:
    """Yield the root's inputs as they are, and then in each narrower type that holds its values."""
    node, name, signature = m.root, kind(m.root), m.site().signature
    yield node.inputs
    variable = signature.input(1 if name == "Where" else 0)[1]
    slots = [i for i, v in enumerate(node.inputs) if v and signature.input(i)[1] == variable]
    results = [v for i, v in enumerate(node.outputs) if signature.output(i)[1] == variable]
    if not slots or m.dtype(node.inputs[slots[0]]) not in (*INTEGERS, Type.BOOL):
        return
    typed = [*map(m.input, slots), *results]
    for narrower, exact in ((Type.INT32, _EXACT_IN_INT32), (Type.FLOAT, _EXACT_IN_FLOAT)):
        if name in exact and all(fits(m, ranges, value, narrower) for value in typed):
            inputs = list(node.inputs)
            for slot in slots:
                on_host = slot in m.placement.host_inputs(node)
                inputs[slot] = _narrowed(m, m.input(slot), narrower, on_host=on_host)
            yield inputs


def fits(m: Match, ranges: Ranges, value: ir.Value, narrower: Type, depth: int = 6) -> bool:
    """Return whether a type holds every element that the value has in a run that succeeds."""
    limit = LIMITS[narrower]
    if ranges.within(value, -limit, limit - 1):
        return True
    if value.is_graph_output() or not depth or not uses(value):
        return False
    for reader, index in uses(value):
        name = kind(reader)
        if name in LOOKUPS and index == 1:
            # An index that is out of range makes the run fail.
            bounded = narrower == Type.INT32  # A float would not survive a change to fp16.
        elif name == "Add" or (name in RESHAPES and index == 0):
            rising = name != "Add" or all(ranges.within(v, 0, 2**62) for v in operands(reader))
            bounded = rising and fits(m, ranges, reader.outputs[0], narrower, depth - 1)
        else:
            bounded = name == "Shape"
        if not bounded:
            return False
    return not all(kind(reader) == "Shape" for reader, _ in uses(value))


def is_one_size(fact: Fact, opset: int) -> bool:
    """Return whether a value is a single size, which can reach the device without a copy."""
    return fact.items is not None and len(fact.items) == 1 and opset >= 11


def _narrowed(m: Match, value: ir.Value, narrower: Type, *, on_host: bool = False) -> ir.Value:
    if (content := array(value)) is not None:
        return m.constant(content.astype(narrower.numpy()))
    if not on_host and is_one_size(m.fact(value), m.opset) and m.dtype(value) != Type.BOOL:
        # Range reads its bounds on the host and writes on the device.
        (item,) = m.fact(value).items or ()
        ends = (size(m, end, Type.INT32) for end in (item, item - 1))
        value = reshape(m, m.vouch(m.op.Range(*ends, -1), (1,)), m.shape(value))
    if not on_host and (count := _places(m, value)) is not None:
        # A device reads int64 only as the indices of a Gather.
        value = m.op.Gather(m.op.Range(0, size(m, count, Type.INT32), 1), value)
    return m.cast(value if m.dtype(value) == Type.BOOL else m.cast(value, Type.INT32), narrower)


def _places(m: Match, value: ir.Value) -> Dim | None:
    """Return among how many places the device has picked the indices that a value holds."""
    node = producer(value, "ArgMax", "ArgMin", "TopK")
    if node is None or value is not node.outputs[-1] or not m.placement.is_on_device(value):
        return None
    site = m.site(node)
    return site.length(0, site.attribute("axis", -1 if node.op_type == "TopK" else 0))


def _restored(m: Match, new: ir.Value, old: ir.Value) -> ir.Value:
    """Cast back by way of int32, which the next operator's own cast can then cancel."""
    if m.dtype(new) == Type.FLOAT and m.dtype(old) in INTEGERS:
        new = m.cast(new, Type.INT32)
    return m.cast(new, m.dtype(old))
