"""What a pass that plans over the whole graph is given: a view of it, and checked edits."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.errors import CheckError, ModelError
from fusions.graph import drop_unread_initializers, is_check, kind, label
from fusions.providers.exposure import Finding
from fusions.providers.placement import Placement
from fusions.providers.target import Target
from fusions.rewrite import branching
from fusions.rewrite.driver import attempt
from fusions.rewrite.journal import Reason, Step
from fusions.rewrite.match import Match
from fusions.rewrite.passes import Action, Pass
from fusions.rewrite.workspace import Workspace
from fusions.structure import put_in_order


class Editor:
    def __init__(self, workspace: Workspace, by: Pass) -> None:
        self._workspace, self._pass = workspace, by
        self.disturbed: list[ir.Node | None] | None = []
        """The nodes that the edits touched. None if that may be any."""

    # The view

    @property
    def target(self) -> Target:
        return self._workspace.target

    @property
    def opset(self) -> int:
        return self._workspace.opset

    @property
    def facts(self) -> Facts:
        return self._current.facts

    @property
    def placement(self) -> Placement:
        return self._current.placement

    @property
    def can_check(self) -> bool:
        return self._workspace.liberties.checks

    def graphs(self) -> list[ir.Graph]:
        return self._current.graphs()

    def nodes(self, *kinds: str) -> Iterator[ir.Node]:
        """Yield the nodes of these kinds, or all, in order. Those removed meanwhile are skipped."""
        workspace = self._current
        if not kinds or any(map(workspace.kinds.get, kinds)):
            for node in workspace.nodes():
                wanted = not kinds or kind(node) in kinds
                if wanted and workspace.is_alive(node) and not is_check(node):
                    yield node

    def has(self, node: ir.Node) -> bool:
        return self._current.is_alive(node)

    def hazards(self, node: ir.Node) -> list[Finding]:
        return self._current.exposure.of(node)

    def may_touch(self, node: ir.Node) -> bool:
        """Check the allowlist, analysing the model only if that is needed."""
        if self._pass.providers is None:
            return True
        return self._pass.admits(
            self.target.provider if self._pass.moves else self.placement.owner(node)
        )

    def refuse(self, node: ir.Node, reason: str) -> None:
        """Report a near miss."""
        self._workspace.journal.refuse(node, self._pass.name, Reason(reason))

    # The edits

    def apply(self, root: ir.Node, action: Action, *, quietly: bool = False) -> bool:
        """Make the edit that a rule would, under the same guards. Return whether it was made."""
        workspace = self._current
        outcome = attempt(workspace, Match(workspace, root), action, self._pass)
        if isinstance(outcome, Reason) and not quietly:
            workspace.journal.refuse(root, self._pass.name, outcome)
        if isinstance(outcome, list) and self.disturbed is not None:
            self.disturbed += outcome
        return isinstance(outcome, list)

    def would_apply(self, root: ir.Node, action: Action, *, explain: bool = False) -> bool:
        workspace = self._current
        outcome = attempt(workspace, Match(workspace, root), action, self._pass, commit=False)
        if isinstance(outcome, Reason) and explain:
            workspace.journal.refuse(root, self._pass.name, outcome)
        return outcome == []

    def remove_dead(self) -> None:
        """Remove the nodes and the constants that no output depends on."""
        workspace, removed = self._current, list[str]()
        for node in reversed(workspace.nodes()):
            if workspace.is_alive(node) and workspace.is_dead(node) and self.may_touch(node):
                if not removed:
                    workspace.journal.check_limit()
                removed.append(label(node))
                workspace.remove(node)
        if [graph for graph in workspace.graphs() if drop_unread_initializers(graph)] or removed:
            workspace.journal.steps.append(Step(self._pass.name, tuple(removed)))

    def merge(self, constants: Mapping[ir.Value, ir.Value]) -> None:
        """Make the readers of each constant read another, which holds the same."""
        workspace = self._current
        if constants:
            workspace.journal.check_limit()
            workspace.journal.steps.append(Step(self._pass.name, ()))
        for old, new in constants.items():
            assert workspace.facts[old] == workspace.facts[new]
            if self.disturbed is not None:
                self.disturbed += workspace.readers(old)
            workspace.replace(old, new, rename=False)
        for key in [key for key, value in workspace.lookups.items() if value in constants]:
            workspace.lookups[key] = constants[workspace.lookups[key]]
        workspace.facts.forget(list(constants))

    def restructure(
        self, edit: Callable[[ir.Model], bool], successors: Mapping[Any, Any] | None = None
    ) -> None:
        """Change the model as a whole. `edit` returns whether it did; the result must be valid.

        If it makes nodes and values anew, `successors` then says which stands for which.
        """
        workspace = self._workspace
        workspace.journal.check_limit()
        if workspace.is_current:
            workspace.sweep_up()
        if edit(workspace.model):
            workspace.journal.follow(successors or {})
            self._restructured()

    def branch(self, condition: branching.Condition, stand_ins: branching.StandIns) -> None:
        """Give the model a second form for inputs that meet a condition."""
        workspace = self._current
        workspace.journal.check_limit()
        workspace.sweep_up()
        branching.branch(workspace, condition, stand_ins)
        self._restructured()

    def change_opset(
        self, opset: int, restate: Callable[[ir.Node], Callable[[], None]], mend: Action
    ) -> bool:
        """Move to another opset, unless that gives some node a hazard which `mend` cannot remove.

        `restate` adapts a node, and returns what undoes that.
        """
        workspace, imports = self._current, self._workspace.model.opset_imports
        workspace.journal.check_limit()
        had = {node: {each.hazard for each in self.hazards(node)} for node in self.nodes()}
        old, undo = imports[""], [restate(node) for node in workspace.nodes()]
        imports[""], workspace.is_current = opset, False
        gained = {
            node: found
            for node in had
            if (found := [f for f in self.hazards(node) if f.hazard not in had[node]])
        }
        stuck = [node for node in gained if not self.would_apply(node, mend)]
        for node in stuck:
            self.refuse(node, f"in opset {opset} it would move to the device: {gained[node][0]}")
        if stuck:
            for each in undo:
                each()
            imports[""], workspace.is_current = old, False
            return False
        self._restructured()
        for node in gained:
            self.apply(node, mend)
        return True

    @property
    def _current(self) -> Workspace:
        self._workspace.refresh()
        return self._workspace

    def _restructured(self) -> None:
        try:
            put_in_order(self._workspace.model)
        except ModelError as error:
            raise CheckError(f"pass {self._pass.name} left the model invalid: {error}") from error
        self._workspace.journal.steps.append(Step(self._pass.name, ()))
        self._workspace.is_current, self.disturbed = False, None
