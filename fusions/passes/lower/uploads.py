"""Send all integer inputs to the device in one copy."""

from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import COMPARISONS, VIEWS
from fusions.analysis.views import view_chain
from fusions.graph import Type, array, kind, operands, uses
from fusions.passes.lower.retyping import LIMITS, fits
from fusions.passes.simplify.slices import MAX_PARTS
from fusions.providers.placement import pin
from fusions.rewrite import Kind, Match, Replacement, Stage, any_op, rule
from fusions.rewrite.lengths import sizes

_READERS = ("Gather", "Cast", *COMPARISONS)
_SPREADS = (*VIEWS, "Expand", "Tile", "Slice")


class Crossing(NamedTuple):
    """An int64 tensor of the host that, after some views, a reader needs on the device."""

    source: ir.Value
    views: list[ir.Node]
    slot: int


class Batch(NamedTuple):
    sources: list[ir.Value]
    parts: list[ir.Value]
    """The sources on the device, once the first reader has built that."""


@rule(any_op(*_READERS), kind=Kind.LOWERING, stage=Stage.GATHER)
def upload_gathering(m: Match) -> Replacement:
    """Join token ids, masks and positions on the CPU, upload them once, and split them again.

    They travel as floats, and only those are taken whose readers cannot tell the difference.
    """
    if m.target.enable_int64 or not m.target.cpu_fallback:
        return None
    if (crossing := _crossing(m, m.root)) is None:
        return None
    key = upload_gathering, m.workspace.round, m.graph
    if key not in m.workspace.memo:
        m.workspace.memo[key] = _batches(m)
    if m.root not in m.workspace.memo[key]:
        return None
    batch, index = m.workspace.memo[key][m.root]
    if not batch.parts or not m.is_ready(batch.parts[0]):
        batch.parts[:] = _parts(m, batch.sources)
    value = batch.parts[index]
    if _is_stacked(m, batch.sources):
        value = m.op.Squeeze(value, axes=[0])
    for node in crossing.views:
        value = m.copy(node, value)
    inputs = operands(m.root)
    if kind(m.root) in COMPARISONS:
        inputs[1 - crossing.slot] = m.cast(inputs[1 - crossing.slot], Type.FLOAT)
    inputs[crossing.slot] = m.cast(value, Type.INT32) if kind(m.root) == "Gather" else value
    return m.copy(m.root, *inputs)


def _crossing(m: Match, node: ir.Node) -> Crossing | None:
    placement, name, inputs = m.workspace.placement, kind(node), operands(node)
    if name not in _READERS or pin(node):
        return None
    slot = 1 if name == "Gather" or (name in COMPARISONS and inputs[0].is_initializer()) else 0
    value, fact = inputs[slot], m.fact(inputs[slot])
    if fact.dtype != Type.INT64 or fact.items is not None or value.is_initializer():
        return None
    limit = LIMITS[Type.FLOAT]
    if name == "Gather":
        shape = m.fact(inputs[0]).shape
        rows = shape[m.site(node).axis(0, len(shape))] if shape else limit
        exact = placement.on_device(node) and m.sizes.bounds(rows)[1] < limit
    elif name == "Cast":
        exact = m.fact(node.outputs[0]).dtype in (Type.FLOAT, Type.FLOAT16, Type.BOOL)
        exact = exact or fits(m, m.ranges(), value, Type.FLOAT)
    else:
        other = array(inputs[1 - slot], limit=1)
        exact = other is not None and all(abs(int(each)) < limit for each in other.flat)
    readers = uses(node.outputs[0])
    if not exact or (node.outputs[0].is_graph_output() and name != "Gather"):
        return None
    if name != "Gather" and not all(placement.reads_on_device(*use) for use in readers):
        return None
    source, views = view_chain(value, _SPREADS)
    shape = m.fact(source).shape
    return Crossing(source, views, slot) if shape and _is_from_inputs(m, source) else None


def _is_from_inputs(m: Match, value: ir.Value, depth: int = 8) -> bool:
    """Return whether the CPU can compute a value before the device has done anything."""
    node = value.producer()
    if node is None:
        return value.is_initializer() or value.graph is m.workspace.model.graph
    if not depth or node.graph is not m.graph or m.workspace.placement.on_device(node):
        return False
    repeatable = m.workspace.computation(node, m.graph) is not None
    return repeatable and all(_is_from_inputs(m, each, depth - 1) for each in operands(node))


def _batches(m: Match) -> dict[ir.Node, tuple[Batch, int]]:
    """Group sources that can be joined along their last axis, if that saves an upload."""
    groups: dict[dims.Shape, dict[ir.Node, ir.Value]] = defaultdict(dict)
    for node in m.graph:
        crossing = _crossing(m, node) if m.workspace.is_alive(node) else None
        if crossing is not None and not crossing.source.is_initializer():
            groups[m.shape(crossing.source)[:-1]][node] = crossing.source
    batches: dict[ir.Node, tuple[Batch, int]] = {}
    for sources in groups.values():
        batch = Batch(list(dict.fromkeys(sources.values()))[:MAX_PARTS], [])
        readers = [node for node, source in sources.items() if source in batch.sources]
        uploads = {n.inputs[1] if kind(n) == "Gather" else n.outputs[0] for n in readers}
        if len(uploads) > 1:
            batches |= {node: (batch, batch.sources.index(sources[node])) for node in readers}
    return batches


def _parts(m: Match, batch: list[ir.Value]) -> list[ir.Value]:
    sources = [_computed_here(m, value) for value in batch]
    if len(sources) == 1:
        return [m.cast(sources[0], Type.FLOAT)]
    axis, widths = len(m.shape(batch[0])) - 1, [m.shape(value)[-1] for value in batch]
    # The Split always states its sizes: JSEP takes wrong ones from a shape that is not fixed.
    if _is_stacked(m, batch):
        m.require(len(set(widths)) == 1, "Split takes computed sizes only from opset 13")
        sources, axis, widths = [m.op.Unsqueeze(v, axes=[0]) for v in sources], 0, [1] * len(batch)
    joined = m.cast(m.op.Concat(*sources, axis=axis), Type.FLOAT)
    split = dims.static(widths) or sizes(m, widths)
    return list(m.emit("Split", joined, outputs=len(batch), axis=axis, split=split))


def _is_stacked(m: Match, batch: list[ir.Value]) -> bool:
    """Return whether the sources are joined along a new axis, to give the Split fixed sizes."""
    widths = [m.shape(value)[-1] for value in batch]
    return len(batch) > 1 and m.workspace.opset < 13 and dims.static(widths) is None


def _computed_here(m: Match, value: ir.Value) -> ir.Value:
    node = value.producer()
    if node is None or m.is_ready(value):
        return value
    m.require(m.workspace.is_alive(node), "an input's computation has changed")
    inputs = (each and _computed_here(m, each) for each in node.inputs)
    return m.copy_all(node, *inputs)[value.index() or 0]
