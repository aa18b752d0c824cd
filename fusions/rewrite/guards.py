"""The conditions that every rewrite must meet, whatever its mathematics."""

from collections.abc import Mapping

import onnx_ir as ir

from fusions.analysis.schemas import signature_of, type_name
from fusions.graph import kind, label, operands, uses
from fusions.providers.hazards import hazards
from fusions.providers.names import CPU, short
from fusions.providers.placement import pin
from fusions.rewrite.match import Match, Refusal
from fusions.rewrite.passes import Kind, Pass

Changes = Mapping[ir.Value, ir.Value]


def check(m: Match, changes: Changes, by: Pass) -> ir.Node:
    """Raise `Refusal`, or return the node before which the replacement goes."""
    _check_owners(m, by)
    if by.kind is Kind.FUSION:
        _check_closed(m, changes)
    for old, new in changes.items():
        _check_same_kind_of_value(m, old, new)
    for node in m.built:
        _check_standard(m, node, by)
        _check_runnable(m, node, by)
    return _insertion_point(m, changes)


def _check_owners(m: Match, by: Pass) -> None:
    placement = m.workspace.placement
    if by.providers is None and by.kind is not Kind.FUSION and not any(map(pin, m.nodes)):
        return
    owners = dict.fromkeys(map(placement.owner, m.nodes))
    if len(owners) > 1 and (by.kind is Kind.FUSION or any(map(pin, m.nodes))):
        raise Refusal(f"its nodes have different owners: {', '.join(sorted(map(short, owners)))}")
    owner = m.target.provider if by.kind is Kind.LOWERING and not pin(m.root) else None
    for each in [owner] if owner else owners:
        m.require(by.admits(each), f"{short(each)} is not in the pass's allowlist")


def _check_closed(m: Match, changes: Changes) -> None:
    for node in m.nodes:
        m.require(node.graph is m.graph, "its nodes are in different graphs")
        for value in node.outputs:
            if value in changes:
                continue
            m.require(not value.is_graph_output(), f"{value.name!r} is an output of the graph")
            for reader, _ in uses(value):
                if reader not in m.nodes and reader.graph is not None:
                    raise Refusal(f"{value.name!r} is also read by {label(reader)!r}")


def _check_same_kind_of_value(m: Match, old: ir.Value, new: ir.Value) -> None:
    before, after = m.fact(old), m.fact(new)
    if before.dtype and after.dtype and before.dtype != after.dtype:
        raise Refusal(
            f"the result would be {type_name(after.dtype)}, not {type_name(before.dtype)}"
        )
    if old is m.output and m.binding.rank:
        m.require(len(m.shape(new)) >= m.binding.rank, "a constant raises the rank of the result")
    if before.shape is None or after.shape is None:
        return
    clash = len(before.shape) != len(after.shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(before.shape, after.shape)
    )
    m.require(not clash, f"the result would have shape {[*after.shape]}, not {[*before.shape]}")


def _check_standard(m: Match, node: ir.Node, by: Pass) -> None:
    """Level 1 brings in no operator of the runtime's own, though it may rebuild one."""
    signature = signature_of(node, m.workspace.model)
    if by.level == 1 and (signature is None or signature.standard is None):
        rebuilt = any(kind(node) == kind(old) for old in m.nodes)
        m.require(rebuilt, f"opset {m.workspace.opset} has no {node.op_type}; it needs Level 2")


def _check_runnable(m: Match, node: ir.Node, by: Pass) -> None:
    placement = m.workspace.placement
    support, owner = placement.support, m.owner
    if signature_of(node, m.workspace.model) is None:
        return  # A user's own operator: only they know where it runs.
    if not support.runs_on_cpu(node) and m.target.cpu_fallback and support.runs_on_cpu(m.root):
        raise Refusal(
            f"the CPU provider, which browsers fall back to, could not run {node.op_type}"
        )
    for hazard in hazards(node, placement.owner(node), m.target, m.facts, m.graph):
        old = (hazards(each, placement.owner(each), m.target, m.facts) for each in m.nodes)
        inherited = by.kind is not Kind.LOWERING and any(hazard in each for each in old)
        m.require(inherited, f"{hazard.name}: {hazard.effect}")
    if owner is None or by.kind is Kind.LOWERING or m.fact(node.outputs[0]).items is not None:
        return
    if pin(node):
        miss = support.miss(owner, m.root) is None and support.miss(owner, node)
    elif owner == CPU and placement.on_device(node):
        inputs = (value for each in m.nodes for value in operands(each))
        m.require(any(map(placement.is_on_device, inputs)), "the result would leave the CPU")
        return
    else:
        miss = not any(map(placement.falls_back, m.nodes)) and placement.why_not(node)
    if miss:
        raise Refusal(f"{short(owner)} could not run {node.op_type}: {miss.detail}")


def _insertion_point(m: Match, changes: Changes) -> ir.Node:
    workspace, first = m.workspace, m.root
    if len(changes) > 1 or m.output not in changes:
        readers = (
            workspace.enclosing(reader, m.graph)
            for value in changes
            for reader, _ in uses(value)
            if reader not in m.nodes and reader.graph is not None
        )
        first = min((m.root, *readers), key=workspace.positions.__getitem__)
    built = {value for node in m.built for value in node.outputs}
    for value in (*changes.values(), *(value for node in m.built for value in operands(node))):
        ready = value in built or (value not in changes and workspace.precedes(value, first))
        m.require(ready, f"{value.name!r} is not yet computed where the result is first read")
    return first
