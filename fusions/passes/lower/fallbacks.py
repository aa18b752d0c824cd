"""Move CPU nodes to the device, choosing those whose moving saves the most copies."""

from collections.abc import Iterator

import onnx_ir as ir

from fusions.analysis.fact import Unknowable
from fusions.analysis.ranges import Ranges
from fusions.graph import kind, operands, uses
from fusions.passes.lower.cut import Network
from fusions.passes.lower.retyping import attempts, is_one_size
from fusions.providers.placement import Placement, pin
from fusions.providers.traits import HOST_INPUTS, HOST_OUTPUTS
from fusions.rewrite import Kind, Match, Refusal, Replacement, Stage, Workspace, any_op, rule

_UPLOAD, _READBACK = 2, 3
_DEVICE, _HOST = "device", "host"


@rule(any_op(), kind=Kind.LOWERING, stage=Stage.PLACE)
def fallback_lowering(m: Match) -> Replacement:
    """Rewrite CPU nodes exactly, so that the device runs them, wherever that saves a copy.

    int64 and bool work moves to int32 or float where ranges prove that nothing changes, and
    operators with no kernel become formulas of others.
    """
    workspace = m.workspace
    if not _is_candidate(workspace, m.root):
        return None
    chosen, ranges = workspace.memo.setdefault(
        (fallback_lowering, workspace.round), ({}, m.ranges())
    )
    if m.root not in chosen and _can_move(workspace, m.root, ranges):
        chosen.update(_plan(workspace, m.root, ranges) | chosen)
    return _lowered(m, ranges) if chosen.get(m.root) else None


def _is_candidate(workspace: Workspace, node: ir.Node) -> bool:
    """Shape arithmetic stays where it is: it is read on the host."""
    if not workspace.is_alive(node) or not node.outputs or pin(node):
        return False
    is_arithmetic = workspace.facts[node.outputs[0]].items is not None
    return workspace.placement.falls_back(node) and (
        not is_arithmetic or kind(node) in HOST_OUTPUTS
    )


def _lowered(m: Match, ranges: Ranges) -> dict[ir.Value, ir.Value] | None:
    """Build the first attempt in which only casts and sizes are left to the CPU."""
    placement = m.workspace.placement
    for outputs in attempts(m, ranges):
        needed = m.needed_by(outputs)
        left = [n for n in needed if placement.falls_back(n) and m.fact(n.outputs[0]).items is None]
        entering = all(kind(n) == "Cast" and n.inputs[0] in m.root.inputs for n in left)
        read = {*outputs, *(value for node in needed for value in node.inputs)}
        recast = kind(m.root) == "Cast" and (m.input() in read or not is_one_size(m, m.input()))
        if entering and m.output not in read and not recast:
            return dict(zip(m.root.outputs, outputs))
    return None


def _can_move(workspace: Workspace, node: ir.Node, ranges: Ranges) -> bool:
    trial = Match(workspace, node)
    try:
        return _lowered(trial, ranges) is not None
    except (Refusal, Unknowable):
        return False
    finally:
        trial.keep_only(())


def _plan(workspace: Workspace, start: ir.Node, ranges: Ranges) -> dict[ir.Node, bool]:
    """Decide for a connected set of CPU nodes which of them move, by a minimum cut."""
    island, pending = {start: None}, [start]
    while pending:
        for node in _neighbours(pending.pop()):
            if node not in island and node.graph is start.graph and _is_candidate(workspace, node):
                island[node] = None
                pending.append(node)
    movable = {node for node in island if _can_move(workspace, node, ranges)}
    if not workspace.target.cpu_fallback:
        return {node: node in movable for node in island}
    network = Network()
    for value in dict.fromkeys(v for node in island for v in (*operands(node), *node.outputs)):
        if not value.is_initializer():
            _charge(network, value, movable, Match(workspace, start))
    moved = network.source_side(_DEVICE, _HOST)
    return {node: node in moved for node in island}


def _neighbours(node: ir.Node) -> Iterator[ir.Node]:
    for value in (*operands(node), *node.outputs):
        if value.producer() is not None or value.is_graph_input():
            yield from filter(None, (value.producer(), *(reader for reader, _ in uses(value))))


def _charge(network: Network, value: ir.Value, movable: set[ir.Node], m: Match) -> None:
    """Charge one copy if the value is made on one side and read on the other."""
    placement: Placement = m.workspace.placement
    node = value.producer()
    source: object = _DEVICE if placement.is_on_device(value) else _HOST
    if node in movable and kind(node) not in HOST_OUTPUTS:
        source = node
    if not is_one_size(m, value):
        network.connect((value, _DEVICE), source, _UPLOAD)
    network.connect(source, (value, _HOST), _READBACK)
    for reader, index in uses(value):
        side: object = _DEVICE if placement.reads_on_device(reader, index) else _HOST
        if reader in movable and index not in HOST_INPUTS.get(kind(reader), ()):
            side = reader
        network.connect(side, (value, _DEVICE))
        network.connect((value, _HOST), side)
