"""Apply rules to a fixed point, visiting nodes in the order in which they run."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from fusions.analysis.fact import Unknowable
from fusions.errors import CheckError
from fusions.graph import is_used, kind, label, producer, sole_reader, uses
from fusions.providers.placement import PREDICTED, PROVIDER
from fusions.rewrite import guards
from fusions.rewrite.journal import Step
from fusions.rewrite.match import Match, Refusal, Replacement
from fusions.rewrite.passes import Kind, Pass, Rule
from fusions.rewrite.patterns import Binding
from fusions.rewrite.workspace import Position, Workspace

_REWRITES_PER_NODE = 40


class Driver:
    """Runs `passes`, of which the earlier wins where two apply, on one workspace."""

    def __init__(self, workspace: Workspace, passes: Sequence[Pass]) -> None:
        workspace.refresh()
        workspace.round += 1
        self._workspace = workspace
        self._rules = [(each, rule) for each in passes for rule in each.rules]
        self._by_kind: dict[str, list[tuple[Pass, Rule]]] = {}
        self._heap: list[tuple[Position, ir.Node]] = []
        self._queued: set[ir.Node] = set()
        self._stale: set[ir.Node] = set()
        self._refused: dict[ir.Node, None] = {}

    def run(self, roots: frozenset[str] | None = None) -> bool:
        """Start from the nodes of these kinds, or from all. Return whether anything changed."""
        workspace, steps = self._workspace, self._workspace.journal.steps
        start = settled = len(steps)
        limit = start + _REWRITES_PER_NODE * len(workspace.positions) + 1000
        self._enqueue(n for n in workspace.positions if roots is None or kind(n) in roots)
        try:
            while self._heap:
                node = heapq.heappop(self._heap)[1]
                self._queued.discard(node)
                if workspace.is_alive(node):
                    self._visit(node)
                if len(steps) > limit:
                    (name, _), *_ = Counter(step.name for step in steps[-100:]).most_common()
                    raise CheckError(f"pass {name} keeps rewriting its own results")
                if not self._heap and len(steps) > settled:
                    # What stood in the way of a near match may have gone since.
                    settled = len(steps)
                    self._enqueue(self._refused)
                    self._refused = {}
        finally:
            workspace.sweep_up()
        return len(steps) > start

    def _enqueue(self, nodes: Iterable[ir.Node | None]) -> None:
        positions = self._workspace.positions
        for node in nodes:
            if node is not None and node not in self._queued and node in positions:
                self._queued.add(node)
                heapq.heappush(self._heap, (positions[node], node))

    def _visit(self, node: ir.Node) -> None:
        workspace = self._workspace
        if node in self._stale:
            self._reinfer(node)
        if not node.outputs:
            return
        name = kind(node)
        if name not in self._by_kind:
            self._by_kind[name] = [
                (each, rule)
                for each, rule in self._rules
                if rule.pattern.roots is None or name in rule.pattern.roots
            ]
        self._enqueue([workspace.note_computation(node)])
        for each, rule in self._by_kind[name]:
            if rule.pattern.needs <= workspace.kinds and self._try(node, each, rule):
                return

    def _reinfer(self, node: ir.Node) -> None:
        self._stale.discard(node)
        facts = self._workspace.facts
        for value, fact in zip(node.outputs, facts.infer(node)):
            if (joined := facts[value].joined(fact)) != facts[value]:
                facts[value] = joined
                self._workspace.placement.forget(node)
                self._disturb(value, stale=True)
        self._workspace.carriers.add(node)

    def _disturb(self, value: ir.Value, *, stale: bool) -> None:
        readers = [reader for reader, _ in uses(value)]
        if value.is_graph_output() and (holder := self._workspace.holder(value.graph)):
            readers.append(holder)
        self._enqueue(readers)
        if stale:
            self._stale.update(readers)

    def _try(self, node: ir.Node, by: Pass, rule: Rule) -> bool:
        workspace, reason, flaw = self._workspace, None, None
        for binding in rule.pattern.match(node.outputs[0], Binding(workspace.facts, {}, {})):
            if binding.flaw:
                flaw = flaw or binding.flaw
                continue
            match = Match(workspace, node, binding)
            try:
                if changes := self._changes(match, rule.action(match)):
                    self._commit(match, changes, guards.check(match, changes, by), by)
                    return True
            except Refusal as refusal:
                reason = reason or str(refusal)
            except Unknowable:
                reason = reason or "an axis or a shape is not known before the model runs"
            finally:
                match.keep_only(())
        if by.kind is not Kind.CLEANUP and (reason := reason or flaw):
            workspace.journal.refusals.setdefault(node, {})[by.name] = reason
            self._refused[node] = None
        return False

    def _changes(self, m: Match, replacement: Replacement) -> dict[ir.Value, ir.Value]:
        if replacement is None:
            return {}
        proposed = replacement if isinstance(replacement, Mapping) else {m.output: replacement}
        changes: dict[ir.Value, ir.Value] = {}
        for old, new in proposed.items():
            if old is new or not is_used(old):
                continue
            if old.is_graph_output() and not _can_be_output(m, new, changes):
                if not (m.built or new.is_initializer()) and m.nodes.keys() <= {
                    m.root,
                    new.producer(),
                }:
                    return {}  # An Identity in the root's place would gain nothing.
                if producer(old, "Identity") and m.root.inputs[0] is new:
                    continue
                new = m.alias(new)
            changes[old] = new
        m.keep_only(list(changes.values()))
        return changes

    def _commit(self, m: Match, changes: guards.Changes, before: ir.Node, by: Pass) -> None:
        workspace = self._workspace
        workspace.journal.check_limit()
        workspace.journal.steps.append(Step(by.name, tuple(map(label, m.nodes))))
        m.name_built()
        built, m.built = m.built, []
        workspace.insert(built, before)
        fresh = {value for node in built for value in node.outputs}
        for old, new in changes.items():
            known = workspace.facts[old]
            if new in fresh:
                workspace.facts[new] = known.joined(workspace.facts[new])
                _inherit_annotations(old, new)
            self._disturb(old, stale=new.is_initializer() or workspace.facts[new] != known)
            workspace.replace(old, new, rename=new in fresh or old.is_graph_output())
            fresh.discard(new)
        for node in built:
            workspace.carriers.add(node)
        self._enqueue(built)
        replaced = filter(None, (old.producer() for old in changes))
        self._enqueue(map(sole_reader, workspace.remove_if_dead(replaced)))


def _can_be_output(m: Match, value: ir.Value, changes: guards.Changes) -> bool:
    """Return whether a value can take over the name and the place of a graph output."""
    node = value.producer()
    if node is None or value.is_graph_output() or value in changes.values():
        return False
    return node.graph is None or node.graph is m.graph


def _inherit_annotations(old: ir.Value, new: ir.Value) -> None:
    source, heir = old.producer(), new.producer()
    if source is not None and heir is not None:
        heir.doc_string = heir.doc_string or source.doc_string
        for key, text in source.metadata_props.items():
            if key not in (PROVIDER, PREDICTED):
                heir.metadata_props.setdefault(key, text)
