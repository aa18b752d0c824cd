"""The conditions that every rewrite must meet, whatever its mathematics."""

from collections.abc import Mapping

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.analysis.operators import OWN_DOMAIN
from fusions.analysis.schemas import signature_of, type_name
from fusions.graph import kind, label, operands, uses
from fusions.providers.names import CPU, short
from fusions.providers.placement import pin
from fusions.rewrite.match import Match
from fusions.rewrite.passes import Pass
from fusions.rewrite.refusal import Refusal
from fusions.rewrite.workspace import Workspace

Changes = Mapping[ir.Value, ir.Value]


def check(workspace: Workspace, m: Match, changes: Changes, by: Pass) -> None:
    """Raise `Refusal` unless the replacement may stand for the match."""
    _check_owners(m, by)
    if by.fuses:
        _check_closed(m, changes)
    for old, new in changes.items():
        _check_same_kind_of_value(workspace, m, old, new)
    for node in m.built:
        # Only a user knows where an operator of their own runs.
        if signature_of(node, workspace.model) is not None and node.domain != OWN_DOMAIN:
            _check_standard(workspace, m, node, by)
            check_loads(m, node)
            if not by.moves and workspace.facts[node.outputs[0]].items is None:
                _check_stays(m, node)


def _check_owners(m: Match, by: Pass) -> None:
    pinned = any(map(pin, m.nodes))
    if by.providers is None and not by.fuses and not pinned:
        return
    owners = dict.fromkeys(map(m.placement.owner, m.nodes))
    if len(owners) > 1 and (by.fuses or pinned):
        raise Refusal(f"its nodes have different owners: {', '.join(sorted(map(short, owners)))}")
    for each in [m.target.provider] if by.moves and not pinned else owners:
        m.require(by.admits(each), f"{short(each)} is not in the pass's allowlist")


def _check_closed(m: Match, changes: Changes) -> None:
    for node in m.nodes:
        m.require(node.graph is m.graph, "its nodes are in different graphs")
        for value in node.outputs:
            if value in changes:
                continue
            if value.is_graph_output():
                raise Refusal(f"{value.name!r} is an output of the graph")
            for reader, _ in uses(value):
                if reader not in m.nodes and reader.graph is not None:
                    raise Refusal(f"{value.name!r} is also read by {label(reader)!r}")


def _check_same_kind_of_value(workspace: Workspace, m: Match, old: ir.Value, new: ir.Value) -> None:
    before, after = workspace.facts[old], workspace.facts[new]
    if before.dtype and after.dtype and before.dtype != after.dtype:
        raise Refusal(
            f"the result would be {type_name(after.dtype)}, not {type_name(before.dtype)}"
        )
    if old is m.output and m.binding.rank:
        m.require(len(m.shape(new)) >= m.binding.rank, "a constant raises the rank of the result")
    if before.shape is None or after.shape is None or before.shape == after.shape:
        return
    same = len(before.shape) == len(after.shape) and all(
        a == b or _says_nothing(workspace, a, new) for a, b in zip(before.shape, after.shape)
    )
    m.require(same, f"the result would have shape {[*after.shape]}, not {[*before.shape]}")


def _says_nothing(workspace: Workspace, length: Dim, new: ir.Value) -> bool:
    """Return whether a length is one that the analysis gave up on, and the replacement forgets."""
    kept = {leaf for dim in workspace.facts[new].shape or () for leaf in dims.leaves(dim)}
    return any(leaf.is_inner and leaf not in kept for leaf in dims.leaves(length))


def _check_standard(workspace: Workspace, m: Match, node: ir.Node, by: Pass) -> None:
    """Level 1 brings in no operator of the runtime's own, though it may rebuild one."""
    signature = signature_of(node, workspace.model)
    if by.level == 1 and signature is not None and signature.standard is None:
        rebuilt = any(kind(node) == kind(old) for old in m.nodes)
        m.require(rebuilt, f"opset {m.opset} has no {node.op_type}; it needs Level 2")


def check_loads(m: Match, node: ir.Node) -> None:
    """Every required release loads the node, and can run it on the CPU, as browsers may."""
    support = m.placement.support
    for cpu in m.target.fallbacks or ([m.target.profile_for(CPU)] if m.target.cpu_fallback else []):
        stays = m.target.device_only and not m.placement.falls_back(node)
        objection = (support.unreadable if stays else support.objection)(cpu, node)
        if objection and not any(support.objection(cpu, old) for old in m.nodes):
            raise Refusal(f"{cpu}, to which a browser falls back, could not run it: {objection}")


def _check_stays(m: Match, node: ir.Node) -> None:
    """The replacement runs where the matched nodes did."""
    placement, owner = m.placement, m.owner
    if owner is None:
        return
    if not placement.on_device(m.root) and placement.on_device(node):
        inputs = (value for each in m.nodes for value in operands(each))
        m.require(any(map(placement.is_on_device, inputs)), "the result would leave the CPU")
        return
    devices = [m.target.profile_for(owner)] if pin(node) else m.target.devices
    for profile in devices:
        miss = placement.support.miss(profile, node)
        if miss and not any(placement.support.miss(profile, old) for old in m.nodes):
            raise Refusal(f"{short(profile.provider)} could not run {node.op_type}: {miss.detail}")
