"""The order of passes, and how they are run."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata
from itertools import groupby
from typing import Self

from fusions import allowlists
from fusions.errors import OptionError, unknown
from fusions.passes import built_in
from fusions.providers import names
from fusions.rewrite import Kind, Pass, Workspace
from fusions.rewrite.driver import Driver
from fusions.rewrite.journal import Step

ENTRY_POINTS = "fusions.passes"
ALWAYS = ("ConstantLifting", "DeadCodeElimination", "IdentityElimination")
"""What `only` keeps in any case, since no pattern matches without them."""

_MAX_ROUNDS = 6

Progress = Callable[[str], None]


class Pipeline:
    """A list of passes. By default: ours in production order, then those of other packages."""

    def __init__(self, passes: Iterable[Pass] | None = None) -> None:
        self._passes: list[Pass] = []
        for each in (*_production(), *_installed()) if passes is None else passes:
            self.add(each)

    @property
    def passes(self) -> Sequence[Pass]:
        """The passes in order. One that has a form at each level appears twice."""
        return tuple(self._passes)

    def add(self, new: Pass, *, before: str | None = None, after: str | None = None) -> Self:
        """Add a pass at the end of its stage, or next to another pass and in that one's stage."""
        if not isinstance(new, Pass):
            raise OptionError(f"{new!r} is not a pass; make one with @fusions.rule")
        if any((each.name, each.level) == (new.name, new.level) for each in self._passes):
            raise OptionError(f"the pipeline already has a pass named {new.name}")
        if new.providers is not None:
            new = dataclasses.replace(new, providers=set(map(names.resolve, new.providers)))
        if before is not None and after is not None:
            raise OptionError("give `before` or `after`, not both")
        if (neighbour := before or after) is None:
            index = sum(each.runs_in <= new.runs_in for each in self._passes)
        else:
            beside = self._named(neighbour)[0 if before else -1]
            new = dataclasses.replace(new, stage=beside.runs_in)
            index = self._passes.index(beside) + (after is not None)
        self._passes.insert(index, new)
        return self

    def remove(self, *unwanted: str) -> Self:
        gone = [each for name in unwanted for each in self._named(name)]
        self._passes = [each for each in self._passes if each not in gone]
        return self

    def move(self, name: str, *, before: str | None = None, after: str | None = None) -> Self:
        rest = Pipeline(self._passes).remove(name)
        for each in self._named(name):
            rest.add(each, before=before, after=after)
        self._passes = rest._passes
        return self

    def allow(
        self, name: str, providers: Collection[str] | None, *, level: int | None = None
    ) -> Self:
        """Replace a pass's allowlist, at one level or at both. None admits every provider."""
        admitted = None if providers is None else set(map(names.resolve, providers))
        for each in self._named(name):
            if level in (None, each.level):
                self._passes[self._passes.index(each)] = dataclasses.replace(
                    each, providers=admitted
                )
        return self

    def select(
        self, level: int, only: Collection[str] = (), skip: Collection[str] = ()
    ) -> "Pipeline":
        if level not in (1, 2):
            raise OptionError(f"the level is 1 or 2, not {level!r}")
        wanted = [each for name in only for each in self._named(name)]
        return Pipeline(
            each
            for each in Pipeline(self._passes).remove(*skip).passes
            if each.level <= level
            and (not only or each.name in ALWAYS or each.name in {w.name for w in wanted})
        )

    def load(self, workspace: Workspace) -> None:
        """Do only what the runtime itself does to a model before it places the nodes."""
        for each in self._passes:
            if each.name in ("FunctionInlining", "ConstantLifting"):
                _transform(workspace, each)

    def run(self, workspace: Workspace, progress: Progress = lambda _: None) -> None:
        """Run the stages in order, and again until nothing changes, so that a rerun is idle."""
        journal = workspace.journal
        for number in range(_MAX_ROUNDS):
            done = len(journal.steps)
            journal.refusals.clear()
            passes = [each for each in self._passes if each.repeats or not number]
            self._round(workspace, passes, progress)
            if len(journal.steps) == done:
                return
            workspace.is_current = False

    @staticmethod
    def _round(workspace: Workspace, passes: list[Pass], progress: Progress) -> None:
        cleanups: list[Pass] = []
        for (stage, _), group in groupby(passes, lambda p: (p.runs_in, p.transform and p.name)):
            progress(stage.name.lower())
            first, *rest = group
            if first.transform is None:
                roots = [rule.pattern.roots for each in (first, *rest) for rule in each.rules]
                kinds = None if None in roots else frozenset().union(*filter(None, roots))
                Driver(workspace, [*cleanups, first, *rest]).run(kinds)
                cleanups += [each for each in (first, *rest) if each.kind is Kind.CLEANUP]
                continue
            while _transform(workspace, first) and cleanups:
                Driver(workspace, cleanups).run()
                if not first.repeats:
                    break

    def _named(self, name: str) -> list[Pass]:
        found = [each for each in self._passes if each.name.lower() == name.lower()]
        if not found:
            raise unknown("pass", name, (each.name for each in self._passes))
        return found


def _transform(workspace: Workspace, by: Pass) -> bool:
    assert by.transform is not None
    workspace.journal.check_limit()
    changed = by.transform(workspace, by)
    if changed:
        workspace.is_current = False
        workspace.journal.steps.append(Step(by.name, ()))
    return changed


def _production() -> Iterable[Pass]:
    for level, table in ((1, allowlists.LEVEL_1), (2, allowlists.LEVEL_2)):
        for name, providers in table.items():
            yield dataclasses.replace(built_in()[name], level=level, providers=providers)


def _installed() -> Iterable[Pass]:
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda each: each.name):
        try:
            yield entry.load()
        except (ImportError, AttributeError) as error:
            raise OptionError(f"cannot load the pass {entry.value}: {error}") from error
