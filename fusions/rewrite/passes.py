"""What a pass is, and the decorators that make one."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Collection

import onnx_ir as ir

from fusions.rewrite.match import Match, Replacement
from fusions.rewrite.patterns import Pattern
from fusions.rewrite.workspace import Workspace

Action = Callable[[Match], Replacement]
Transform = Callable[[Workspace, "Pass"], bool]
"""Edits the model directly, and returns whether it changed anything."""


class Kind(enum.Enum):
    FUSION = enum.auto()
    """Its nodes have one owner, which the result keeps, and no other reader of their values."""
    CLEANUP = enum.auto()
    """Its nodes may have other readers and other owners. It also runs in every later stage."""
    LOWERING = enum.auto()
    """Its purpose is to change who owns the work."""


class Stage(enum.IntEnum):
    """The rules of one stage run together, until none applies."""

    NORMALIZE = enum.auto()
    SIMPLIFY = enum.auto()
    RECOGNIZE = enum.auto()
    LOWER = enum.auto()
    PLACE = enum.auto()
    FUSE = enum.auto()
    MERGE = enum.auto()
    PACK = enum.auto()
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
    kind: Kind = Kind.FUSION
    stage: Stage | None = None
    """By default RECOGNIZE at Level 1, and FUSE at Level 2."""
    rules: list[Rule] = dataclasses.field(default_factory=list)
    transform: Transform | None = None
    repeats: bool = True
    """Whether it runs again for as long as anything changes, rather than exactly once."""

    def rule(self, pattern: Pattern) -> Callable[[Action], Action]:
        """Add another rule to this pass."""

        def add(action: Action) -> Action:
            self.rules.append(Rule(pattern, action))
            return action

        return add

    def admits(self, owner: str | None) -> bool:
        return self.providers is None or owner in self.providers

    def may_touch(self, workspace: Workspace, node: ir.Node) -> bool:
        """Check the allowlist for a transform, analysing the model only if that is needed."""
        return self.providers is None or self.admits(workspace.owner(node))

    @property
    def runs_in(self) -> Stage:
        if self.stage is not None:
            return self.stage
        if self.kind is not Kind.FUSION:
            return Stage.SIMPLIFY if self.kind is Kind.CLEANUP else Stage.LOWER
        return Stage.RECOGNIZE if self.level == 1 else Stage.FUSE


def rule(
    pattern: Pattern,
    *,
    level: int = 2,
    providers: Collection[str] | None = None,
    kind: Kind = Kind.FUSION,
    stage: Stage | None = None,
) -> Callable[[Action], Pass]:
    """Make a pass of a function that builds the replacement for each match of `pattern`.

    The function's name, in CamelCase, names the pass, and its docstring describes it.
    """

    def make(action: Action) -> Pass:
        rules = [Rule(pattern, action)]
        return Pass(*describe(action), level, providers, kind, stage, rules)

    return make


def transform(*, stage: Stage, level: int = 2) -> Callable[[Transform], Pass]:
    """Make a pass of a function that needs the whole model. It must keep the allowlist itself."""
    return lambda function: Pass(*describe(function), level, stage=stage, transform=function)


def describe(function: Callable[..., object]) -> tuple[str, str]:
    name = "".join(word[:1].upper() + word[1:] for word in function.__name__.split("_"))
    return name, inspect.getdoc(function) or ""
