"""The nodes that stop a run for which the rewrites were not proven.

Each check ends in a node that fails, and whose name says why: the runtime puts that name in its
error. Nothing reads its result, and the runtime runs such nodes all the same. Checks look only at
shapes and at inputs, in types that keep them on the CPU.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.assumptions import Axis, axis_names
from fusions.analysis.dims import Dim, Unknowable
from fusions.errors import CheckError
from fusions.graph import (
    CHECK,
    FLOATS,
    Type,
    is_check,
    is_used,
    label,
    operand,
    result,
    subgraphs,
    uses,
    walk,
)
from fusions.providers.hazard import Bound
from fusions.rewrite.edit import install
from fusions.rewrite.lengths import host_type, shape_of, size
from fusions.rewrite.match import Match
from fusions.rewrite.refusal import Refusal
from fusions.rewrite.workspace import Workspace

MODERATE = 2**30
"""The magnitude up to which an integer input passes its check."""

_STOP = f"{CHECK}: "
_ON_GPUS = "on a GPU "
"""Begins the checks that spare the CPU: those for empty tensors, and all in a result for it."""
_BY_NAME = "differ in length; --ignore-dim-names lifts that"
_CACHE_SLOTS, _BIAS_SLOT, _SCORES_SLOT = (6, 7), 5, 3


def add(workspace: Workspace) -> None:
    """Check all that the journal's rewrites rest on."""
    journal, had = workspace.journal, set(described(workspace.model))
    for node in workspace.nodes():
        scores = result(node, _SCORES_SLOT) if node.op_type == "MultiHeadAttention" else None
        if scores is not None and not is_used(scores):
            _release(workspace, node, scores)
    for root, bound in _bounds(workspace):
        if bound.violation not in had:
            _check_bound(workspace, root, bound)
    for value in journal.moderate:
        _check_moderate(workspace, value)
    if journal.counts_on_names:
        for graph, inputs in _scopes(workspace):
            _check_same_lengths(workspace, graph, inputs, had)
    for graph in workspace.graphs():
        _run_first(graph)


def stop_jsep(workspace: Workspace, value: ir.Value, violation: str) -> None:
    """Slice no elements from a tensor, with steps and without axes, which only JSEP rejects."""
    m = _builder(workspace, min(workspace.readers(value), key=workspace.positions.__getitem__))
    floats = value if m.dtype(value) in FLOATS else m.cast(value, Type.FLOAT)
    _finish(workspace, m, m.op.Slice(floats, [0], [0], steps=[1]), violation)


def described(model: ir.Model) -> list[str]:
    """Return what each check of a model says when it fails."""
    stops = (node.name or "" for node in walk(model.graph) if label(node).startswith(_STOP))
    return list(dict.fromkeys(name.removeprefix(_STOP).rstrip("_0123456789") for name in stops))


def drop_passed(workspace: Workspace) -> None:
    """Remove the checks of an earlier run that sizes which are now fixed are sure to pass."""
    fixed = all(
        dims.static(workspace.facts[v].shape) is not None for v in workspace.model.graph.inputs
    )
    for node in workspace.nodes():
        may_go = label(node).startswith(_STOP) and (fixed or node.op_type == "Slice")
        if may_go and _passes(workspace, node):
            pending: list[ir.Node | None] = [node]
            while pending:
                each = pending.pop()
                if each and workspace.is_alive(each) and not any(map(is_used, each.outputs)):
                    pending += (value.producer() for value in workspace.remove(each))
    workspace.sweep_up()


def _passes(workspace: Workspace, stop: ir.Node) -> bool:
    if stop.op_type == "Slice":  # Where JSEP must run the result, it gets another form instead.
        return not workspace.target.uploads_in_order
    if _ON_GPUS in label(stop):
        return workspace.facts[stop.inputs[0]].shape == (1,)
    return _BY_NAME in label(stop) or workspace.facts[stop.inputs[1]].items == (0,)


def _builder(workspace: Workspace, before: ir.Node) -> Match:
    m = Match(workspace, before)
    m.builds_check = True
    return m


def _finish(workspace: Workspace, m: Match, last: ir.Value, violation: str | None = None) -> None:
    m.keep_only([last])
    for node in m.built:
        node.name = f"{CHECK}/{node.op_type}"
    if violation is not None:
        m.built[-1].name = _STOP + violation
    install(workspace, m, m.root)


def _release(workspace: Workspace, node: ir.Node, scores: ir.Value) -> None:
    """The runtime frees a tensor after its last reader, and so never if it has none. It lets
    tensors share their memory if they are declared with one shape."""
    assert node.graph is not None
    shape = workspace.facts[scores].shape
    if shape and not any(leaf.is_inner for dim in shape for leaf in dims.leaves(dim)):
        scores.shape = ir.Shape([n if isinstance(n, int) else f"{CHECK}:{n}" for n in shape])
    reader = ir.node("Shape", [scores], name=workspace.names.node(f"{CHECK}/release"))
    reader.outputs[0].name = workspace.names.value(f"{reader.name}_output")
    workspace.append(reader, node.graph)


def _run_first(graph: ir.Graph) -> None:
    """The runtime starts from the last node that nothing reads, and works back through them."""
    ends = [node for node in graph if is_check(node) and not is_used(node.outputs[0])]
    releases = sorted((n for n in ends if n.op_type == "Shape"), key=_serial, reverse=True)
    graph.extend([*releases, *(node for node in ends if node.op_type != "Shape")])


def _serial(node: ir.Node) -> int:
    return int(label(node).rpartition("release")[2].lstrip("_") or 0)


def _bounds(workspace: Workspace) -> Iterator[tuple[ir.Node, Bound]]:
    """Yield the tightest bound on each size, with the first node that needs one."""
    tightest: dict[tuple[ir.Graph | None, Dim], tuple[ir.Node, Bound]] = {}
    for node in (node for node in workspace.nodes() if node in workspace.journal.unproven):
        excused = workspace.journal.excused.get(node, ())
        for finding in (f for f in workspace.exposure.of(node) if not f.is_among(excused)):
            for bound in finding.bounds:
                if workspace.opset >= 10 and not (workspace.target.is_device and bound.most):
                    bound = bound._replace(violation=_ON_GPUS + bound.violation)
                factor = math.gcd(*dims.terms(bound.size).values())
                least = dims.from_terms({m: c // factor for m, c in dims.terms(bound.size).items()})
                bound = Bound(least, bound.most // factor, bound.violation)
                root, known = tightest.setdefault((node.graph, least), (node, bound))
                tightest[node.graph, least] = root, min(known, bound, key=lambda each: each.most)
    yield from (each for each in tightest.values() if not _is_implied(workspace, each, tightest))
    covered = {leaf for _, dim in tightest for leaf in dims.leaves(dim)}
    longest, main = workspace.facts.assumptions.longest_axis, workspace.model.graph
    if workspace.journal.counts_on_lengths and len(main):
        fed = [value for value in main.inputs if is_used(value)]
        lengths = dict.fromkeys(dim for v in fed for dim in workspace.facts[v].shape or ())
        free = [
            dim
            for dim in lengths
            if dims.leaves(dim) - covered and workspace.witnesses.among_inputs(main, dim)
        ]
        if total := sum(free):
            violation = f"an input is longer than {longest:,}; --skip FallbackLowering lifts that"
            yield main[-1], Bound(total, longest, violation)


def _is_implied(
    workspace: Workspace,
    entry: tuple[ir.Node, Bound],
    every: dict[tuple[ir.Graph | None, Dim], tuple[ir.Node, Bound]],
) -> bool:
    node, bound = entry
    return any(
        graph is node.graph
        and other.size != bound.size
        and other.most <= bound.most
        and workspace.facts.sizes(graph).at_most(bound.size, other.size)
        for (graph, _), (_, other) in every.items()
    )


def _check_bound(workspace: Workspace, root: ir.Node, bound: Bound) -> None:
    m = _builder(workspace, root)
    dtype = host_type(m)
    try:
        excess = _excess(m, bound, dtype)
    except (Refusal, Unknowable) as error:
        raise CheckError(f"the size of {label(root)!r} cannot be checked: {error}") from error
    stop = _stop_gpus_unless_zero if bound.violation.startswith(_ON_GPUS) else _stop_unless_zero
    _finish(workspace, m, stop(m, excess), bound.violation)


def _excess(m: Match, bound: Bound, dtype: Type) -> ir.Value:
    """Return a number that is 0 unless the bound is broken."""
    count = dims.as_atom(1 - bound.size)
    if count is not None and count.op == "min" and 1 in count.args:
        return m.op.Div(1, size(m, sum(count.args), dtype))  # That is 1 / (n + 1).
    return m.op.Div(size(m, bound.size, dtype), bound.most + 1)


def _stop_unless_zero(m: Match, numbers: ir.Value) -> ir.Value:
    """An index over 0 is out of range for a table of one element. Gather reports that as an error,
    where other operators throw, which loses the name in browsers and leaves the session locked."""
    return m.op.Gather(np.zeros(1, host_type(m).numpy()), m.cast(numbers, Type.INT64))


def _stop_gpus_unless_zero(m: Match, number: ir.Value) -> ir.Value:
    """The CPU has no limit. It alone finds the greatest of no numbers."""
    start = m.op.Unsqueeze(m.cast(number, Type.INT64), axes=[0])
    return m.op.ReduceMax(m.op.Slice(np.zeros(1, np.float32), start, [1]))


def _check_moderate(workspace: Workspace, value: ir.Value) -> None:
    """A table of two elements takes the indices from -2 to 1."""
    m = _builder(workspace, workspace.model.graph[-1])
    stop = m.op.Gather(np.zeros(2, np.int64), m.op.Div(value, MODERATE // 2))
    violation = (
        f"{value.name} holds a number beyond {MODERATE:,}; --skip UploadGathering lifts that"
    )
    _finish(workspace, m, stop, violation)


def inputs_read(model: ir.Model) -> dict[ir.Graph, set[ir.Value]]:
    """Return the inputs that a run reads: for a merged model, by the branch that it takes.

    Callers feed dummies to the others.
    """
    holders = [node for node in model.graph if subgraphs(node)]
    is_merged = len(holders) == 1 and holders[0].op_type == "If"
    found = {}
    for graph in subgraphs(holders[0]) if is_merged else [model.graph]:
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
    """MultiHeadAttention stops by itself unless its past fits its query and its bias."""
    readers = [(node, index) for node, index in uses(value) if node in nodes]
    return bool(readers) and all(
        node.op_type == "MultiHeadAttention" and index in _CACHE_SLOTS and operand(node, _BIAS_SLOT)
        for node, index in readers
    )


def _check_same_lengths(
    workspace: Workspace, graph: ir.Graph, inputs: list[ir.Value], had: set[str]
) -> None:
    """Take each length from the next in its group. Unless all are equal, one result is over 0."""
    by_name, spelling = {value.name: value for value in inputs}, axis_names(workspace.model)
    groups = [
        present
        for group in workspace.facts.assumptions.same_lengths
        if len(present := [axis for axis in group if axis[0] in by_name]) > 1
    ]
    names = ", ".join(dict.fromkeys(spelling[group[0]] for group in groups))
    violation = f"input axes of one name ({names}) {_BY_NAME}"
    if not groups or violation in had:
        return
    m = _builder(workspace, graph[-1])
    dtype = host_type(m)
    read = [by_name[name] for name in dict.fromkeys(name for group in groups for name, _ in group)]
    axes: list[Axis] = [(v.name or "", axis) for v in read for axis in range(len(m.shape(v)))]
    own = [axes.index(axis) for group in groups for axis in group]
    following = [axes.index(axis) for group in groups for axis in (*group[1:], group[0])]
    shapes = [m.cast(shape_of(m, value), dtype) for value in read]
    lengths = m.op.Concat(*shapes, axis=0) if len(shapes) > 1 else shapes[0]
    differences = m.op.Sub(m.op.Gather(lengths, own), m.op.Gather(lengths, following))
    _finish(workspace, m, _stop_unless_zero(m, differences), violation)
