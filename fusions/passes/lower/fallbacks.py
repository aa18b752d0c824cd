"""Move CPU nodes to the device, choosing those whose moving saves the most copies."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from fusions.analysis.ranges import Ranges
from fusions.graph import Type, is_check, kind, operands, uses
from fusions.passes.lower.cut import Network
from fusions.passes.lower.retyping import attempts, is_one_size
from fusions.providers.placement import pin
from fusions.rewrite import Editor, Match, Replacement, planner

_DEVICE, _HOST = "device", "host"


@planner(moves=True)
def fallback_lowering(editor: Editor) -> None:
    """Rewrite nodes that would run on the CPU so that the device runs them, wherever that saves a
    copy. 64-bit and boolean work moves to int32 or float where no value can change, and operators
    with no kernel become formulas of others."""
    if not editor.target.is_device:
        return
    lower = partial(_lowered, ranges=Ranges(editor.facts))
    candidates = dict.fromkeys(node for node in editor.nodes() if _is_candidate(editor, node))
    chosen: set[ir.Node] = set()
    for island in _islands(candidates):
        movable = {node for node in island if editor.would_apply(node, lower)}
        if editor.target.cpu_fallback:
            vanishing = {node for node in island if _narrows(editor, node, movable)}
            movable &= _cheapest(editor, island, movable | vanishing)
        chosen |= movable
    for node in editor.nodes() if chosen else ():
        if node in chosen:
            editor.apply(node, lower, quietly=True)


def _is_candidate(editor: Editor, node: ir.Node) -> bool:
    """Shape arithmetic stays where it is: it is read on the host."""
    if not node.outputs or not editor.placement.falls_back(node) or pin(node):
        return False
    return editor.facts[node.outputs[0]].items is None or editor.placement.writes_to_host(node)


def _narrows(editor: Editor, node: ir.Node, movable: set[ir.Node]) -> bool:
    """A Cast to int32 goes away by itself, once what it reads is computed in int32."""
    is_int32 = kind(node) == "Cast" and editor.facts[node.outputs[0]].dtype == Type.INT32
    return is_int32 and operands(node)[0].producer() in movable


def _lowered(m: Match, ranges: Ranges) -> Replacement:
    """Build the first attempt in which only casts and sizes are left to the CPU."""
    m.ranges_used.append(ranges)
    second_best = None
    for outputs in attempts(m, ranges):
        needed = m.needed_by(outputs)
        tensors = [node for node in needed if m.fact(node.outputs[0]).items is None]
        work = [n for n in tensors if not (kind(n) == "Cast" and n.inputs[0] in m.root.inputs)]
        read = {*outputs, *(value for node in needed for value in node.inputs)}
        recast = kind(m.root) == "Cast" and m.input() in (
            *outputs,
            *(n.inputs[0] for n in work if kind(n) == "Cast"),
        )
        if any(map(m.placement.falls_back, work)) or m.output in read or recast or not work:
            continue
        changes = dict(zip(m.root.outputs, outputs))
        if not any(
            m.placement.support.miss(each, node) for each in m.target.fragile for node in work
        ):
            return changes
        second_best = second_best or changes
    return second_best


def _islands(candidates: dict[ir.Node, None]) -> Iterator[list[ir.Node]]:
    """Yield the sets of candidates that values connect."""
    seen: set[ir.Node | ir.Value] = set()
    for start in (node for node in candidates if node not in seen):
        island = [start]
        seen.add(start)
        for member in island:
            for value in (*operands(member), *member.outputs):
                if value in seen or (value.producer() is None and not value.is_graph_input()):
                    continue
                seen.add(value)
                for node in (value.producer(), *(reader for reader, _ in uses(value))):
                    if node in candidates and node not in seen and node.graph is start.graph:
                        seen.add(node)
                        island.append(node)
        yield island


def _cheapest(editor: Editor, island: list[ir.Node], movable: set[ir.Node]) -> set[ir.Node]:
    """Decide which nodes move, by a minimum cut."""
    network = Network()
    for value in dict.fromkeys(v for node in island for v in (*operands(node), *node.outputs)):
        if movable and not value.is_initializer():
            _charge(editor, network, value, movable)
    return movable & network.source_side(_DEVICE, _HOST)


def _charge(editor: Editor, network: Network, value: ir.Value, movable: set[ir.Node]) -> None:
    """Charge one copy if the value is made on one side and read on the other."""
    placement, node = editor.placement, value.producer()
    assert editor.target.main is not None
    costs = editor.target.main.costs
    source: object = _DEVICE if placement.is_on_device(value) else _HOST
    if node is not None and node in movable and not placement.writes_to_host(node):
        source = node
    if not is_one_size(editor.facts[value], editor.opset):
        network.connect((value, _DEVICE), source, costs.upload)
    network.connect(source, (value, _HOST), costs.readback)
    for reader, index in (use for use in uses(value) if not is_check(use[0])):
        side: object = _DEVICE if placement.reads_on_device(reader, index) else _HOST
        if reader in movable and index not in placement.host_inputs(reader):
            side = reader
        network.connect(side, (value, _DEVICE))
        network.connect((value, _HOST), side)
