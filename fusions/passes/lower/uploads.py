"""Send all integer inputs to the device in one copy."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.operators import COMPARISONS, ELEMENTWISE, LOOKUPS, VIEWS
from fusions.analysis.ranges import Ranges
from fusions.analysis.views import view_chain
from fusions.graph import Type, array, constant, is_form, kind, operands, uses
from fusions.providers.placement import pin
from fusions.rewrite import Editor, Match, Replacement, planner
from fusions.rewrite.checks import MODERATE
from fusions.rewrite.lengths import size, sizes
from fusions.rewrite.twins import is_repeatable

_READERS = (*LOOKUPS, "Cast", *COMPARISONS)
_SPREADS = (*VIEWS, "Expand", "Tile", "Slice")
_INT32 = -(2**31), 2**31 - 1


class Crossing(NamedTuple):
    """A 64-bit tensor of the host that, after some views, a reader needs on the device."""

    source: ir.Value
    views: list[ir.Node]
    slot: int
    needs_clip: bool = False
    """The reader can tell a number that has wrapped round, but not one that was clipped."""
    needs_check: bool = False
    """The reader can tell both. The source is an attention mask, so it is expected to fit."""
    carrier: Type = Type.INT32
    """The type in which it travels."""


@planner(moves=True)
def upload_gathering(editor: Editor) -> None:
    """Join token ids, masks and positions on the CPU, upload them once as int32, and split them
    again on the device. Each upload costs as much as many kernels."""
    target = editor.target
    if target.enable_int64 or not target.cpu_fallback or not target.is_device:
        return
    groups: dict[object, dict[ir.Node, Crossing]] = defaultdict(dict)
    for node in editor.nodes(*_READERS):
        if (crossing := _crossing(editor, node)) is not None:
            shape = editor.facts[crossing.source].shape or ()
            groups[node.graph, shape[:-1], crossing.carrier][node] = crossing
    for group in groups.values():
        _gather(editor, group)


def _gather(editor: Editor, group: dict[ir.Node, Crossing]) -> None:
    """Join sources along their last axis, if that saves an upload."""
    assert editor.target.main is not None
    most = (editor.target.main.limits.buffers or len(group) + 2) - 2
    batch = list(dict.fromkeys(each.source for each in group.values()))[:most]
    group = {node: each for node, each in group.items() if each.source in batch}
    uploads = {n.inputs[1] if kind(n) in LOOKUPS else n.outputs[0] for n in group}
    checked = {each.source for each in group.values() if each.needs_check}
    clip = any(each.needs_clip and each.source not in checked for each in group.values())
    edits = {node: partial(_read, crossing=c, batch=batch, clip=clip) for node, c in group.items()}
    if len(uploads) > 1 and all(editor.would_apply(*each) for each in edits.items()):
        for each in edits.items():
            editor.apply(*each)


def _read(m: Match, crossing: Crossing, batch: list[ir.Value], clip: bool) -> Replacement:
    """Every reader builds the parts, and all but the first find them built."""
    value = _part(m, batch, batch.index(crossing.source), clip, crossing.carrier)
    if crossing.needs_check:
        m.check_moderate(_computed_here(m, crossing.source))
    for node in crossing.views:
        value = m.copy(node, value)
    inputs = operands(m.root)
    if kind(m.root) in COMPARISONS:
        inputs[1 - crossing.slot] = m.cast(inputs[1 - crossing.slot], Type.INT32)
    inputs[crossing.slot] = value
    return m.copy(m.root, *inputs)


def _part(m: Match, batch: list[ir.Value], index: int, clip: bool, carrier: Type) -> ir.Value:
    sources = [_computed_here(m, value) for value in batch]
    axis, widths = len(m.shape(batch[0])) - 1, [m.shape(value)[-1] for value in batch]
    # Split takes computed sizes only from opset 13, so before it they are joined on a new axis.
    if stacked := len(batch) > 1 and m.opset < 13 and dims.static(widths) is None:
        m.require(len(set(widths)) == 1, "Split takes computed sizes only from opset 13")
        sources, axis, widths = [m.op.Unsqueeze(v, axes=[0]) for v in sources], 0, [1] * len(batch)
    joined = m.op.Concat(*sources, axis=axis) if len(batch) > 1 else sources[0]
    joined = m.cast(m.op.Clip(joined, *_INT32) if clip else joined, carrier)
    if len(batch) == 1:
        return joined
    split = dims.static(widths) or sizes(m, widths)
    part = m.emit("Split", joined, outputs=len(batch), axis=axis, split=split)[index]
    if not m.runs_on_device(part):
        start, end = list(accumulate(widths, initial=0))[index : index + 2]
        part = m.op.Slice(joined, sizes(m, [start]), sizes(m, [end]), [axis])
        if not m.runs_on_device(part) and m.target.fragile and m.has("Range"):
            places = m.op.Range(*(size(m, each, Type.INT32) for each in (start, end)), 1)
            part = m.op.Gather(joined, places, axis=axis)
        m.require(m.runs_on_device(part), "the device can neither split nor slice int32")
        m.vouch(part, (1, *m.shape(batch[index])) if stacked else m.shape(batch[index]))
    return m.op.Squeeze(part, axes=[0]) if stacked else part


def _crossing(editor: Editor, node: ir.Node) -> Crossing | None:
    placement, facts, name, inputs = editor.placement, editor.facts, kind(node), operands(node)
    slot = 1 if name in LOOKUPS or (name in COMPARISONS and inputs[0].is_initializer()) else 0
    value, fact = inputs[slot], facts[inputs[slot]]
    result = node.outputs[0]
    is_wanted = not result.is_graph_output() and all(
        placement.reads_on_device(*use) for use in uses(result)
    )
    if name == "Cast" and fact.dtype == Type.DOUBLE and facts[result].dtype == Type.FLOAT:
        is_early = fact.shape and not pin(node) and _is_from_inputs(editor, value, node, depth=12)
        return Crossing(value, [], slot, carrier=Type.FLOAT) if is_early and is_wanted else None
    if fact.dtype != Type.INT64 or fact.items is not None or value.is_initializer() or pin(node):
        return None
    source, views = view_chain(value, _SPREADS)
    if (
        not facts[source].shape
        or source.is_initializer()
        or not _is_from_inputs(editor, source, node)
    ):
        return None
    crossing = Crossing(source, views, slot)
    if name in LOOKUPS:  # An index beyond int32 would make the original fail.
        return crossing if placement.on_device(node) else None
    if not is_wanted:
        return None
    if facts[result].dtype == Type.INT32 or Ranges(facts).within(value, *_INT32):
        return crossing if name == "Cast" or _compares_with_small(inputs[1 - slot]) else None
    if facts[result].dtype != Type.BOOL and name == "Cast":
        return (
            crossing._replace(needs_check=True) if _is_mask_or_positions(editor, source) else None
        )
    exact = editor.opset >= 12 and (name == "Cast" or _compares_with_small(inputs[1 - slot]))
    return crossing._replace(needs_clip=True) if exact else None


def _compares_with_small(other: ir.Value) -> bool:
    content = array(other, limit=1)
    return content is not None and all(abs(int(each)) < MODERATE for each in content.flat)


def _is_mask_or_positions(editor: Editor, source: ir.Value) -> bool:
    """Recognize what ends up in the scores of an attention, or as an angle."""
    is_outermost = source.graph is editor.facts.model.graph or is_form(source.graph)
    if not is_outermost or not editor.can_check:
        return False
    ends = ("Softmax", "MultiHeadAttention", "Cos", "Sin")
    return any(node.op_type in ends for node in _downstream(source))


def _downstream(source: ir.Value) -> Iterator[ir.Node]:
    """Yield the nodes that a value reaches before any weight has mixed it with others."""
    seen, pending = set[ir.Node](), [source]
    while pending and len(seen) < 64:
        for node in (node for node, _ in uses(pending.pop(0)) if node not in seen):
            seen.add(node)
            yield node
            if kind(node) in (*_SPREADS, *ELEMENTWISE, "Concat") or _is_outer_product(node):
                pending += node.outputs


def _is_outer_product(node: ir.Node) -> bool:
    factor = constant(node.inputs[0]) if kind(node) == "MatMul" else None
    return factor is not None and factor.shape.numpy()[-1] == 1


def _is_from_inputs(editor: Editor, value: ir.Value, reader: ir.Node, depth: int = 8) -> bool:
    """Return whether the CPU can compute a value before the device has done anything."""
    node = value.producer()
    if node is None:
        return value.is_initializer() or value.graph is editor.facts.model.graph
    if not depth or node.graph is not reader.graph or editor.placement.on_device(node):
        return False
    earlier = (_is_from_inputs(editor, each, reader, depth - 1) for each in operands(node))
    return is_repeatable(node.domain, node.op_type) and all(earlier)


def _computed_here(m: Match, value: ir.Value) -> ir.Value:
    node = value.producer()
    if node is None or m.is_ready(value):
        return value
    inputs = (each and _computed_here(m, each) for each in node.inputs)
    return m.copy_all(node, *inputs)[value.index() or 0]
