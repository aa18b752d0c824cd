"""What a pass is, and the decorators that make one."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from fusions.rewrite.match import Match, Replacement
from fusions.rewrite.patterns import Pattern

if TYPE_CHECKING:
    from fusions.rewrite.editor import Editor

Action = Callable[[Match], Replacement]
Plan = Callable[["Editor"], None]


class Stage(enum.IntEnum):
    """The rules of one stage run together, until none applies."""

    NORMALIZE = enum.auto()
    SIMPLIFY = enum.auto()
    RECOGNIZE = enum.auto()
    LOWER = enum.auto()
    PLACE = enum.auto()
    FUSE = enum.auto()
    CHOOSE = enum.auto()
    BRANCH = enum.auto()
    MERGE = enum.auto()
    PACK = enum.auto()
    REPAIR = enum.auto()
    GATHER = enum.auto()
    LAST = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    pattern: Pattern
    action: Action


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    name: str
    summary: str
    level: int = 2
    providers: Collection[str] | None = None
    """The owners whose nodes it may touch; None for all."""
    stage: Stage | None = None
    """By default RECOGNIZE at Level 1, and FUSE at Level 2."""
    rules: list[Rule] = dataclasses.field(default_factory=list)
    plan: Plan | None = None
    """What it does instead of rules, if it needs to see the whole graph."""

    fuses: bool = True
    """Its nodes must have one owner, and their values no other reader."""
    moves: bool = False
    """Its purpose is to change where the work runs, so its allowlist names targets."""
    tidies: bool = False
    """It also runs in every later stage, and its near misses are not worth reporting."""
    repeats: bool = True
    """It runs again for as long as anything changes, rather than exactly once."""
    gain: str | None = None
    """What it gains, if that is worth a larger file."""

    def rule(self, pattern: Pattern) -> Callable[[Action], Action]:
        """Add another rule to this pass. Do that in the file that defines the pass."""

        def add(action: Action) -> Action:
            self.rules.append(Rule(pattern, action))
            return action

        return add

    def admits(self, owner: str | None) -> bool:
        return self.providers is None or owner in self.providers

    @property
    def runs_in(self) -> Stage:
        return self.stage or (Stage.RECOGNIZE if self.level == 1 else Stage.FUSE)


def rule(
    pattern: Pattern,
    *,
    level: int = 2,
    providers: Collection[str] | None = None,
    stage: Stage | None = None,
    fuses: bool = True,
    moves: bool = False,
    tidies: bool = False,
    gain: str | None = None,
) -> Callable[[Action], Pass]:
    """Make a pass of a function that builds the replacement for each match of `pattern`.

    The function's name, in CamelCase, names the pass, and its docstring describes it.
    """

    def make(action: Action) -> Pass:
        found = Pass(*describe(action), level, providers, stage, [Rule(pattern, action)])
        return dataclasses.replace(found, fuses=fuses, moves=moves, tidies=tidies, gain=gain)

    return make


cleanup = partial(rule, fuses=False, tidies=True)
lowering = partial(rule, fuses=False, moves=True)


def planner(*, moves: bool = False, gain: str | None = None) -> Callable[[Plan], Pass]:
    """Make a pass of a function that looks at the whole graph, and then asks for edits."""
    return lambda plan: Pass(*describe(plan), plan=plan, fuses=False, moves=moves, gain=gain)


def describe(function: Callable[..., object]) -> tuple[str, str]:
    name = "".join(word[:1].upper() + word[1:] for word in function.__name__.split("_"))
    return name, inspect.getdoc(function) or ""
