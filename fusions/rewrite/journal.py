"""What the passes did, and what they refused to do."""

import dataclasses
from typing import NamedTuple

import onnx_ir as ir


class Step(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    """The labels of the nodes that the pass rewrote."""


class OutOfSteps(Exception):
    """The pipeline has made as many rewrites as it was allowed."""


@dataclasses.dataclass
class Journal:
    limit: int | None = None
    """Stop after this many rewrites. Halving it finds the one that broke a model."""
    steps: list[Step] = dataclasses.field(default_factory=list)
    refusals: dict[ir.Node, dict[str, str]] = dataclasses.field(default_factory=dict)
    """For each node that ends a near match, the reason that each pass gave."""
    notes: list[str] = dataclasses.field(default_factory=list)

    def check_limit(self) -> None:
        if self.limit is not None and len(self.steps) >= self.limit:
            raise OutOfSteps
