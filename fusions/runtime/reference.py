"""What an original computes on the CPU, on inputs for which it gives something to compare."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fusions.analysis.operators import RANDOM
from fusions.errors import RunError
from fusions.graph import bodies, operand, walk
from fusions.runtime.compare import difference, says_something
from fusions.runtime.feeds import UNUSUAL, USUAL, make_feed
from fusions.runtime.places import Place
from fusions.runtime.runner import Feed, Outcome

Feeds = Sequence[Mapping[str, Any]]

_POSITIVE = tuple(dataclasses.replace(each, positive=True) for each in USUAL)


class Reference:
    """Raises `RunError` if there is nothing to compare."""

    def __init__(
        self, path: Path, model: ir.Model, given: Feeds | None, places: Sequence[Place]
    ) -> None:
        """It runs in the first of `places` that loads it: a provider has operators of its own."""
        self._path, self._places = path, list(places)
        self.feeds: list[Feed] = []
        self.outputs: list[Feed] = []
        self._collect(model, given)
        self.random = self._random_outputs(model)
        names = [name for name in self.outputs[0] if name not in self.random]
        self.void = [name for name in names if not self._has_values(name)]
        """The outputs that are empty, or nowhere finite, on every input."""
        if self.void == names:
            cause = "random" if self.random and not names else "random, empty or nowhere finite"
            hint = (
                "" if given or not names else " on the made-up inputs; give your own with --inputs"
            )
            raise RunError(f"nothing was verified: every output of the original is {cause}{hint}")

    def run(self, path: Path, feeds: Sequence[Feed]) -> list[Outcome]:
        while True:
            runner, setup = self._places[0]
            try:
                return runner.run(path, setup, feeds)
            except RunError:
                if len(self._places) == 1:
                    raise
                del self._places[0]

    def says_something(self, index: int) -> bool:
        outputs = self.outputs[index]
        return any(says_something(outputs[name]) for name in outputs if name not in self.random)

    def _collect(self, model: ir.Model, given: Feeds | None) -> None:
        failure = None
        for sizes in (USUAL, _POSITIVE, UNUSUAL) if given is None else ((),):
            feeds = [dict(each) for each in given or ()]
            feeds += [make_feed(model, each, seed) for seed, each in enumerate(sizes)]
            try:
                outcomes = self.run(self._path, feeds)
            except RunError as error:
                raise RunError(
                    f"nothing was verified: the original does not load: {error}"
                ) from error
            for feed, outcome in zip(feeds, outcomes):
                if isinstance(outcome, RunError):
                    failure = failure or outcome
                else:
                    self.feeds.append(feed)
                    self.outputs.append(outcome)
            if self.outputs and all(map(self._has_values, self.outputs[0])):
                break
        if not self.outputs or (given and failure):
            hint = "" if given else " (inputs were made up; give your own with --inputs)"
            raise RunError(f"nothing was verified: the original does not run{hint}: {failure}")

    def _has_values(self, name: str) -> bool:
        return any(says_something(each[name]) for each in self.outputs)

    def _random_outputs(self, model: ir.Model) -> set[str]:
        draws = (n for graph in bodies(model) for n in walk(graph) if n.op_type in RANDOM)
        if not any(node.op_type != "Dropout" or operand(node, 2) for node in draws):
            return set()
        runs = self.run(self._path, self.feeds * 2)[len(self.feeds) :]
        return {
            name
            for first, again in zip(self.outputs, runs)
            for name in first
            if isinstance(again, RunError) or difference(first[name], again[name], 0)[1]
        }
