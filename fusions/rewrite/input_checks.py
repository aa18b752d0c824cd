"""The checks that hold a run's inputs to the `Assumptions` about their lengths."""

import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fusions import conventions
from fusions.analysis.assumptions import Axis, axis_names, takes_cache_in_place
from fusions.analysis.operators import GQA
from fusions.analysis.sizes import LONGEST
from fusions.graph import holders, kind, operand, subgraphs, uses, walk
from fusions.rewrite.lengths import host_type, shape_of
from fusions.rewrite.match import Match
from fusions.rewrite.stops import builder, finish, stop_unless_equal, stop_unless_zero
from fusions.rewrite.workspace import Workspace

BY_NAME = "differ in length; --ignore-dim-names lifts that"
_CACHE_SLOTS, _BIAS_SLOT, _GROUP_VALUES_SLOT, _STATE_SLOTS = (6, 7), 5, 4, (5, 6)


def add(workspace: Workspace, had: set[str]) -> None:
    """`had` holds what the checks say that the model already has."""
    for graph, inputs in _scopes(workspace):
        _check_same_lengths(workspace, graph, inputs, had)
    _check_sums(workspace, had)
    _check_narrowed(workspace, had)


def inputs_read(model: ir.Model) -> dict[ir.Graph, set[ir.Value]]:
    """Return the inputs that a run reads: for a merged model, by the branch that it takes.

    Callers feed dummies to the others.
    """
    outer = holders(model.graph)
    is_merged = len(outer) == 1 and outer[0].op_type == "If"
    found = {}
    for graph in subgraphs(outer[0]) if is_merged else [model.graph]:
        nodes = {*model.graph, *walk(graph)}
        found[graph] = {v for v in model.graph.inputs if any(n in nodes for n, _ in uses(v))}
    return found


def _scopes(workspace: Workspace) -> Iterator[tuple[ir.Graph, list[ir.Value]]]:
    """An input counts even if it has lost its last reader, since its name may be the reason."""
    model, before = workspace.model, workspace.journal.inputs_read
    for graph, now in inputs_read(model).items():
        nodes = {*model.graph, *walk(graph)}
        read = now | before.get(graph, set[ir.Value]().union(*before.values()))
        checked = (v for v in model.graph.inputs if v in read and not _is_vouched_for(v, nodes))
        if len(graph):
            yield graph, list(checked)


def _is_vouched_for(value: ir.Value, nodes: set[ir.Node]) -> bool:
    """MultiHeadAttention stops by itself unless its past fits its query and its bias, and
    GroupQueryAttention unless its past values fit its past keys. A recurrent operator is defined
    only for states that fit its input."""
    readers = [(node, index) for node, index in uses(value) if node in nodes]
    return bool(readers) and all(
        (
            node.op_type == "MultiHeadAttention"
            and index in _CACHE_SLOTS
            and operand(node, _BIAS_SLOT)
        )
        or (kind(node) == GQA and index == _GROUP_VALUES_SLOT)
        or (node.op_type in ("LSTM", "GRU") and index in _STATE_SLOTS)
        for node, index in readers
    )


def _check_same_lengths(
    workspace: Workspace, graph: ir.Graph, inputs: list[ir.Value], had: set[str]
) -> None:
    """Take each length from the next in its group. Unless all are equal, one result is over 0."""
    present_inputs, spelling = {value.name for value in inputs}, axis_names(workspace.model)
    groups = [
        present
        for group in workspace.facts.assumptions.same_lengths
        if len(present := [axis for axis in group if axis[0] in present_inputs]) > 1
    ]
    names = ", ".join(dict.fromkeys(spelling[group[0]] for group in groups))
    violation = f"input axes of one name ({names}) {BY_NAME}"
    if not groups or violation in had:
        return
    m = builder(workspace, graph[-1])
    own = [axis for group in groups for axis in group]
    following = [axis for group in groups for axis in (*group[1:], group[0])]
    differences = m.op.Sub(*_lengths(m, own, following))
    finish(workspace, m, stop_unless_zero(m, differences), violation)


def _check_sums(workspace: Workspace, had: set[str]) -> None:
    spelling, is_in_place = axis_names(workspace.model), takes_cache_in_place(workspace.model)
    for axis, terms in workspace.facts.assumptions.sums:
        name = spelling.get(axis) or f"{axis[1]} of {axis[0]}"
        violation = f"the axis {name} and the sum that it names {BY_NAME}"
        has_room = is_in_place and axis[0] == conventions.MASK
        violation = (
            "the mask is longer than the cache and the new tokens" if has_room else violation
        )
        if violation not in had:
            m = builder(workspace, workspace.model.graph[-1])
            total, *parts = _lengths(m, [axis], *([term] for term in terms))
            added = functools.reduce(m.op.Add, parts)
            if has_room:
                stop = stop_unless_zero(m, m.op.Div(total, m.op.Add(added, 1)))
            else:
                stop = stop_unless_equal(m, total, added)
            finish(workspace, m, stop, violation)


def _check_narrowed(workspace: Workspace, had: set[str]) -> None:
    narrowed, spelling = workspace.facts.narrowed, axis_names(workspace.model)

    def named(axes: Sequence[Axis]) -> str:
        return ", ".join(spelling.get(axis) or f"axis {axis[1]} of {axis[0]}" for axis in axes)

    filled = [axis for axis, (least, _) in narrowed.items() if least]
    if filled and (violation := f"{named(filled)} is 0; --level 1 lifts that") not in had:
        m = builder(workspace, workspace.model.graph[-1])
        are_empty = m.op.Div(1, m.op.Add(*_lengths(m, filled), 1))
        finish(workspace, m, stop_unless_zero(m, are_empty), violation)
    for most in sorted({most for _, most in narrowed.values()} - {LONGEST}):
        short = [axis for axis in narrowed if narrowed[axis][1] == most]
        if (violation := f"{named(short)} is over {most:,}; --level 1 lifts that") not in had:
            m = builder(workspace, workspace.model.graph[-1])
            excess = m.op.Div(*_lengths(m, short), most + 1)
            finish(workspace, m, stop_unless_zero(m, excess), violation)


def _lengths(m: Match, *wanted: Sequence[Axis]) -> list[ir.Value]:
    """Build a vector of lengths for each list of axes."""
    inputs = {value.name: value for value in m.facts.model.graph.inputs}
    read = [inputs[name] for name in dict.fromkeys(name for axes in wanted for name, _ in axes)]
    every = [(value.name, axis) for value in read for axis in range(len(m.shape(value)))]
    shapes = [m.cast(shape_of(m, value), host_type(m)) for value in read]
    lengths = m.op.Concat(*shapes, axis=0) if len(shapes) > 1 else shapes[0]
    return [m.op.Gather(lengths, list(map(every.index, axes))) for axes in wanted]
