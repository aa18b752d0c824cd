"""Apply rules to a fixed point."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from fusions.analysis.dims import Unknowable
from fusions.errors import CheckError
from fusions.graph import is_check, kind
from fusions.rewrite.edit import Edit
from fusions.rewrite.journal import Reason, Step
from fusions.rewrite.match import Match
from fusions.rewrite.passes import Action, Pass, Rule
from fusions.rewrite.patterns import Binding
from fusions.rewrite.refusal import Choice, Refusal
from fusions.rewrite.workspace import Position, Workspace

_REWRITES_PER_NODE = 40
_MOST_GENERATIONS = 1000
"""How often a node may take the place of one that did so itself. Each lengthens its position."""


def attempt(
    workspace: Workspace, m: Match, action: Action, by: Pass, *, commit: bool = True
) -> list[ir.Node | None] | Reason | None:
    """Return the nodes that an edit disturbed; or why it was refused; or None if there is none."""
    try:
        if (replacement := action(m)) is None:
            return None
        edit = Edit(workspace, m, replacement, by)
        return (edit.commit() if commit else []) if edit else None
    except Refusal as refusal:
        return Reason(str(refusal), isinstance(refusal, Choice))
    except Unknowable:
        return Reason("an axis or a shape is not known before the model runs")
    finally:
        m.keep_only(())


def unsettled(steps: Sequence[Step]) -> CheckError:
    """Name the passes that made the last steps of a run that does not end."""
    first, *others = (name for name, _ in Counter(step.name for step in steps).most_common())
    if not others:
        return CheckError(f"pass {first} keeps rewriting its own results")
    return CheckError(f"passes {first}, {', '.join(others)} keep rewriting each other's results")


class Driver:
    """Runs `passes`, of which the earlier wins where two apply, on one workspace.

    Tensors are visited in the order in which they are computed. Shape arithmetic comes after
    them and from its ends, since most of it is dead by then.
    """

    def __init__(self, workspace: Workspace, passes: Sequence[Pass]) -> None:
        workspace.refresh()
        workspace.exposure.forget()
        self._workspace = workspace
        self._rules = [(each, rule) for each in passes for rule in each.rules]
        self._by_kind: dict[str, list[tuple[Pass, Rule]]] = {}
        self._heap: list[tuple[bool, Position, ir.Node]] = []
        self._queued: set[ir.Node] = set()
        self._refused: dict[ir.Node, None] = {}

    def run(self, start: Iterable[ir.Node | None]) -> None:
        workspace, steps = self._workspace, self._workspace.journal.steps
        settled = len(steps)
        limit = settled + _REWRITES_PER_NODE * len(workspace.positions) + 1000
        self._enqueue(start)
        try:
            while self._heap:
                _, position, node = heapq.heappop(self._heap)
                self._queued.discard(node)
                if workspace.is_alive(node):
                    self._visit(node)
                if len(steps) > limit or len(position) > _MOST_GENERATIONS:
                    raise unsettled(steps[-100:])
                if not self._heap and len(steps) > settled:
                    # What stood in the way of a near match may have gone since.
                    settled = len(steps)
                    self._enqueue(self._refused)
                    self._refused = {}
        finally:
            workspace.sweep_up()

    def _enqueue(self, nodes: Iterable[ir.Node | None]) -> None:
        positions, facts = self._workspace.positions, self._workspace.facts
        for node in nodes:
            if node is None or node in self._queued or node not in positions:
                continue
            if node.outputs and not is_check(node):
                self._queued.add(node)
                position = positions[node]
                if is_arithmetic := facts[node.outputs[0]].items is not None:
                    position = tuple(-each for each in position)
                heapq.heappush(self._heap, (is_arithmetic, position, node))

    def _visit(self, node: ir.Node) -> None:
        name = kind(node)
        if name not in self._by_kind:
            self._by_kind[name] = [
                (each, rule)
                for each, rule in self._rules
                if rule.pattern.roots is None or name in rule.pattern.roots
            ]
        kinds, facts = self._workspace.kinds, self._workspace.facts
        for each, rule in self._by_kind[name]:
            pattern = rule.pattern
            possible = all(map(kinds.get, pattern.needs)) and pattern.may_end_in(node, facts)
            if possible and self._try(node, each, rule):
                return

    def _try(self, node: ir.Node, by: Pass, rule: Rule) -> bool:
        workspace, reason, flaw = self._workspace, None, None
        for binding in rule.pattern.match(node.outputs[0], Binding(workspace.facts, {}, {})):
            if binding.flaw:
                flaw = flaw or Reason(binding.flaw)
                continue
            outcome = attempt(workspace, Match(workspace, node, binding), rule.action, by)
            if isinstance(outcome, list):
                self._enqueue(outcome)
                return True
            reason = reason or outcome
        if not by.tidies and (reason := reason or flaw):
            workspace.journal.refuse(node, by.name, reason)
            self._refused[node] = None
        return False
