"""The nodes that stop a run for which the rewrites were not proven.

Checks look only at shapes and at inputs, in types that keep them on the CPU.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Unknowable
from fusions.analysis.operators import MHA
from fusions.errors import CheckError
from fusions.graph import (
    CHECK,
    FLOATS,
    Type,
    constant,
    is_check,
    is_used,
    kind,
    label,
    operands,
    result,
    uses,
    walk,
)
from fusions.providers.hazard import Bound, Way
from fusions.providers.names import JS
from fusions.providers.profiles.common import unwritten_scores
from fusions.rewrite import input_checks
from fusions.rewrite.lengths import host_type, size
from fusions.rewrite.match import Match
from fusions.rewrite.refusal import Refusal
from fusions.rewrite.stops import STOP, builder, finish, stop_unless_zero
from fusions.rewrite.workspace import Workspace

MODERATE = 2**30
"""The magnitude up to which an integer input passes its check."""

_ON_GPUS = "on a GPU "
"""Begins the checks that spare the CPU: those for empty tensors, and all in a result for it."""
_SCORES_SLOT = 3
_FAULTY_ON_JSEP = "on JSEP a node could give wrong values; --ep js makes a result that runs there"


def add(workspace: Workspace) -> None:
    """Check all that the journal's rewrites rest on."""
    journal, had = workspace.journal, set(described(workspace.model))
    for graph in workspace.graphs() if workspace.kinds[MHA] else ():
        _release_scores(workspace, graph)
    for root, bound in _bounds(workspace):
        if bound.violation not in had:
            _check_bound(workspace, root, bound)
    for value in (each for each in journal.moderate if each.graph is not None):
        _check_moderate(workspace, value)
    if journal.counts_on_names:
        input_checks.add(workspace, had)
    for graph in workspace.graphs():
        _run_first(graph)


def stop_jsep(workspace: Workspace, value: ir.Value, violation: str) -> None:
    """Slice no elements from a tensor, with steps and without axes, which only JSEP rejects."""
    m = builder(workspace, min(workspace.readers(value), key=workspace.positions.__getitem__))
    floats = value if m.dtype(value) in FLOATS else m.cast(value, Type.FLOAT)
    floats = floats if m.fact(value).shape else m.op.Unsqueeze(floats, axes=[0])
    finish(workspace, m, m.op.Slice(floats, [0], [0], steps=[1]), violation)


def keep_jsep_stopped(workspace: Workspace) -> None:
    """Stop JSEP before a fault that is too costly to avoid, if a rewrite has led there: by making
    the node, or by repairing an error that came first."""
    target, journal, main = workspace.target, workspace.journal, workspace.model.graph
    is_bystander = target.is_browser and any(each.provider == JS for each in target.bystanders)
    if not (is_bystander and journal.steps and workspace.opset >= 10):
        return
    workspace.exposure.forget()
    node = next((each for each in workspace.nodes() if _is_led_astray(workspace, each)), None)
    if node is None:
        return
    at_hand = [*(operands(node) if node.graph is main else ()), *main.inputs]
    # The runtime would work out a constant's Slice when it loads the model.
    if varying := [each for each in at_hand if uses(each) and constant(each) is None]:
        value = max(varying, key=lambda each: workspace.facts[each].dtype in FLOATS)
        stop_jsep(workspace, value, _FAULTY_ON_JSEP)


def _is_led_astray(workspace: Workspace, node: ir.Node) -> bool:
    """Return whether a rewrite has left a node to give wrong values on JSEP."""
    return any(
        JS in workspace.journal.revived or Way.STOPPED in each.hazard.ways
        for each in workspace.exposure.of(node)
        if each.profile.provider == JS and each.hazard.silent and each.is_likely
    )


def described(model: ir.Model) -> list[str]:
    """Return what each check of a model says when it fails."""
    stops = (node.name or "" for node in walk(model.graph) if label(node).startswith(STOP))
    return list(dict.fromkeys(name.removeprefix(STOP).rstrip("_0123456789") for name in stops))


def drop_passed(workspace: Workspace) -> None:
    """Remove the checks of an earlier run that sizes which are now fixed are sure to pass."""
    fixed = all(
        dims.static(workspace.facts[v].shape) is not None for v in workspace.model.graph.inputs
    )
    for node in workspace.nodes():
        may_go = label(node).startswith(STOP) and (fixed or node.op_type == "Slice")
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
    return input_checks.BY_NAME in label(stop) or workspace.facts[stop.inputs[1]].items == (0,)


def _release_scores(workspace: Workspace, graph: ir.Graph) -> None:
    """The runtime lets tensors share their memory if they are declared with one shape. Otherwise it
    frees each after its last reader, and so never if it has none.

    One always gets a reader, since hazards count on the error that this causes in some releases.
    """
    every = {node: result(node, _SCORES_SLOT) for node in graph if kind(node) == MHA}
    readable = [scores for node, scores in every.items() if scores and _may_stop(workspace, node)]
    for index, scores in enumerate(readable):
        if is_used(scores):
            continue
        shape = workspace.facts[scores].shape or ()
        if is_named := shape and not any(a.is_inner for dim in shape for a in dims.leaves(dim)):
            scores.shape = ir.Shape([n if isinstance(n, int) else f"{CHECK}:{n}" for n in shape])
        if not (index and is_named):
            reader = ir.node("Shape", [scores], name=workspace.names.node(f"{CHECK}/release"))
            reader.outputs[0].name = workspace.names.value(f"{reader.name}_output")
            workspace.append(reader, graph)


def _may_stop(workspace: Workspace, attention: ir.Node) -> bool:
    """A model's own unread scores get no reader where it would stop a runtime that is promised."""
    target = workspace.target
    if target.provider is None:
        return False
    found = workspace.exposure.anywhere(attention)
    return not any(
        f.hazard.applies is unwritten_scores and f.profile in target.required for f in found
    )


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
    m = builder(workspace, root)
    dtype = host_type(m)
    try:
        excess = _excess(m, bound, dtype)
    except (Refusal, Unknowable) as error:
        raise CheckError(f"the size of {label(root)!r} cannot be checked: {error}") from error
    stop = _stop_gpus_unless_zero if bound.violation.startswith(_ON_GPUS) else stop_unless_zero
    finish(workspace, m, stop(m, excess), bound.violation)


def _excess(m: Match, bound: Bound, dtype: Type) -> ir.Value:
    """Return a number that is 0 unless the bound is broken."""
    count = dims.as_atom(1 - bound.size)
    if count is not None and count.op == "min" and 1 in count.args:
        return m.op.Div(1, size(m, sum(count.args), dtype))  # That is 1 / (n + 1).
    return m.op.Div(size(m, bound.size, dtype), bound.most + 1)


def _stop_gpus_unless_zero(m: Match, number: ir.Value) -> ir.Value:
    """The CPU has no limit. It alone finds the greatest of no numbers."""
    start = m.op.Unsqueeze(m.cast(number, Type.INT64), axes=[0])
    return m.op.ReduceMax(m.op.Slice(np.zeros(1, np.float32), start, [1]))


def _check_moderate(workspace: Workspace, value: ir.Value) -> None:
    """A table of two elements takes the indices from -2 to 1."""
    assert value.graph is not None
    m = builder(workspace, value.graph[-1])
    stop = m.op.Gather(np.zeros(2, np.int64), m.op.Div(value, MODERATE // 2))
    violation = (
        f"{value.name} holds a number beyond {MODERATE:,}; --skip UploadGathering lifts that"
    )
    finish(workspace, m, stop, violation)
