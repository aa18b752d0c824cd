"""One rewrite: proposed by a pass, checked by the guards, and then committed whole."""

from collections.abc import Mapping

import onnx_ir as ir

from fusions import weights
from fusions.graph import (
    constant,
    is_check,
    is_used,
    label,
    metadata,
    operands,
    producer,
    sole_reader,
)
from fusions.providers.placement import PREDICTED, PROVIDER
from fusions.rewrite import growth, guards, order, safety
from fusions.rewrite.journal import Step
from fusions.rewrite.match import Match, Proposal
from fusions.rewrite.passes import Pass
from fusions.rewrite.workspace import Workspace


class Edit:
    """Making one raises `Refusal`, or has no effect. It is false if it would change nothing."""

    def __init__(self, workspace: Workspace, m: Match, replacement: Proposal, by: Pass) -> None:
        self._workspace, self._match, self._pass = workspace, m, by
        self._changes = _changes(m, replacement)
        if self._changes:
            guards.check(workspace, m, self._changes, by)
            self._place = order.place_for(workspace, m, self._changes)
            self._risks = safety.check(m)
            self._growth = growth.check(workspace, m, by)

    def __bool__(self) -> bool:
        return bool(self._changes)

    def commit(self) -> list[ir.Node | None]:
        """Apply the edit. Return the nodes to which some rule may now apply."""
        workspace, m = self._workspace, self._match
        workspace.journal.check_limit()
        self._record()
        built = install(workspace, m, self._place.before)
        workspace.move(self._place.delayed, self._place.before)
        workspace.exposure.add(built)
        fresh = {value for node in built for value in node.outputs}
        disturbed: list[ir.Node | None] = [*built]
        surprised: list[ir.Node] = []
        for old, new in self._changes.items():
            known, readers = workspace.facts[old], workspace.readers(old)
            if new in fresh:
                inferred = workspace.facts[new]
                workspace.facts.forget([new])
                workspace.facts.refine(new, known.joined(inferred))
                _inherit_annotations(old, new)
            # Inference also looks at what a small float constant holds.
            if workspace.facts[new] != known or (constant(new) and known.items is None):
                surprised += readers
            disturbed += readers
            workspace.replace(old, new, rename=new in fresh or old.is_graph_output())
            fresh.discard(new)
        replaced = filter(None, (old.producer() for old in self._changes))
        disturbed += map(sole_reader, workspace.remove_if_dead(replaced))
        return disturbed + workspace.infer_again(surprised)

    def _record(self) -> None:
        m, journal, name = self._match, self._workspace.journal, self._pass.name
        journal.steps.append(Step(name, tuple(map(label, m.nodes))))
        journal.repairs += [(f.hazard.name, f.hazard.effect, label(m.root)) for f in m.repaired]
        journal.revived.update(f.profile.provider for f in m.repaired if not f.hazard.silent)
        journal.unproven.update(self._risks.unproven)
        journal.moderate.update(dict.fromkeys(m.moderate))
        if self._risks.excused:
            journal.excused.update(dict.fromkeys(m.built, self._risks.excused))
        if self._growth.added:
            journal.growth[name] += self._growth.added
            journal.copied.update(self._growth.copied)
        tensors = (value.const_value for value in m.new_constants.values())
        journal.held += sum(t.nbytes for t in tensors if t and not isinstance(t, weights.Streamed))
        journal.counts_on_lengths |= any(each.counts_on_lengths for each in m.ranges_used)
        # The guards' comparison of shapes can rest on a name only where two operands come in.
        journal.counts_on_names = journal.counts_on_names or m.asked_for_facts or _joins(m)


def install(workspace: Workspace, m: Match, before: ir.Node) -> list[ir.Node]:
    """Name all that a match has built, and put it in the graph."""
    stem = label(m.root).rpartition("/")[0] or label(m.root)  # So that names do not grow.
    stem = "checks" if is_check(m.root) else stem
    for (home, content), value in m.new_constants.items():
        value.name = workspace.names.value(f"{stem}/const")
        home.register_initializer(value)
        workspace.lookups[home, content] = value
    for node in m.built:
        node.name = workspace.names.node(node.name or f"{stem}/{node.op_type}")
        for value in node.outputs:
            value.name = value.name and workspace.names.value(f"{stem}/{node.op_type}_output")
    built, m.built, m.new_constants = m.built, [], {}
    workspace.insert(built, before)
    return built


def _changes(m: Match, replacement: Proposal) -> dict[ir.Value, ir.Value]:
    proposed = {m.output: replacement} if isinstance(replacement, ir.Value) else replacement
    changes: dict[ir.Value, ir.Value] = {}
    for old, new in proposed.items():
        if old is new or not is_used(old):
            continue
        if old.is_graph_output() and not _can_be_output(m, new, changes):
            if not (m.built or constant(new)) and m.nodes.keys() <= {m.root, new.producer()}:
                return {}  # An Identity in the root's place would gain nothing.
            if producer(old, "Identity") and m.root.inputs[0] is new:
                continue
            new = m.alias(new)
        changes[old] = new
    m.keep_only(list(changes.values()))
    return changes


def _can_be_output(m: Match, value: ir.Value, changes: Mapping[ir.Value, ir.Value]) -> bool:
    """Return whether a value can take over the name and the place of a graph output."""
    node = value.producer()
    if node is None or value.is_graph_output() or value in changes.values():
        return False
    return node.graph is None or node.graph is m.graph


def _joins(m: Match) -> bool:
    read = {value for node in m.nodes for value in operands(node) if constant(value) is None}
    return sum(value.producer() not in m.nodes for value in read) > 1


def _inherit_annotations(old: ir.Value, new: ir.Value) -> None:
    source, heir = old.producer(), new.producer()
    if source is not None and heir is not None:
        heir.doc_string = heir.doc_string or source.doc_string
        for key, text in metadata(source).items():
            if key not in (PROVIDER, PREDICTED):
                heir.metadata_props.setdefault(key, text)
