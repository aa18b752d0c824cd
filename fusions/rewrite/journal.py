"""What the passes did, and what they refused to do."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir


class Step(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    """The labels of the nodes that the pass rewrote."""


class Reason(NamedTuple):
    text: str
    is_choice: bool = False


class OutOfSteps(Exception):
    """The pipeline has made as many rewrites as it was allowed."""


@dataclasses.dataclass
class Journal:
    limit: int | None = None
    """Stop after this many rewrites. Halving it finds the one that broke a model."""
    steps: list[Step] = dataclasses.field(default_factory=list)
    refusals: dict[ir.Node, dict[str, Reason]] = dataclasses.field(default_factory=dict)
    """For each node that ends a near match, the reason that each pass gave."""
    repairs: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)
    """The name and the effect of a hazard, and the label of the node that had it."""
    revived: set[str] = dataclasses.field(default_factory=set)
    """The providers on which a node that was repaired used to stop the run."""
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    growth: Counter[str] = dataclasses.field(default_factory=Counter)
    """The bytes of constants that each pass added, beyond those that it freed."""
    copied: set[ir.Value] = dataclasses.field(default_factory=set)
    """Weights of which a changed copy was made while other nodes still read them."""
    held: int = 0
    """The bytes of computed constants that are in memory."""

    inputs_read: dict[ir.Graph, set[ir.Value]] = dataclasses.field(default_factory=dict)
    """Those of the original, for each graph that a run may take."""
    counts_on_names: bool = False
    counts_on_lengths: bool = False
    """Whether some rewrite may rest on each of the `Assumptions`."""
    unproven: set[ir.Node] = dataclasses.field(default_factory=set)
    """Nodes that are right only within a bound, which the result must check."""
    moderate: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    """Integer inputs that travel as int32, and whose elements the result must check."""
    excused: dict[ir.Node, set[str]] = dataclasses.field(default_factory=dict)
    """The kinds of hazard that the original already had where these nodes now stand."""

    def check_limit(self) -> None:
        if self.limit is not None and len(self.steps) >= self.limit:
            raise OutOfSteps

    def follow(self, successors: Mapping[Any, Any]) -> None:
        self.unproven = {successors.get(node, node) for node in self.unproven}
        self.moderate = {successors.get(value, value): None for value in self.moderate}
        self.excused = {successors.get(node, node): kinds for node, kinds in self.excused.items()}

    def copy(self, twins: Mapping[ir.Node, ir.Node]) -> None:
        """What holds for a node holds for its copy."""
        self.unproven |= {new for old, new in twins.items() if old in self.unproven}
        self.excused |= {
            new: self.excused[old] for old, new in twins.items() if old in self.excused
        }

    def forget_refusals(self, names: Collection[str]) -> None:
        """These passes are about to look again."""
        kept = (
            (n, {k: v for k, v in by.items() if k not in names}) for n, by in self.refusals.items()
        )
        self.refusals = {node: reasons for node, reasons in kept if reasons}

    def refuse(self, node: ir.Node, name: str, reason: Reason) -> None:
        self.refusals.setdefault(node, {})[name] = reason
