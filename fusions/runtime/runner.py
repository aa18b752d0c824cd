"""Somewhere to run models: this machine's ONNX Runtime, or a browser."""

import abc
import contextlib
import dataclasses
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusions.errors import RunError
from fusions.providers.names import CPU

Feed = dict[str, Any]
Outcome = Feed | RunError
"""A run's outputs by name, or why it failed."""

TIMED_RUNS = 3
"""In each turn of a race, after one untimed run."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """How to run a model."""

    provider: str = CPU
    optimize: bool = True
    """Whether the runtime's own graph optimizer is on."""
    enable_int64: bool = False
    graph_capture: bool = False
    cpu_fallback: bool = True
    disabled_optimizers: tuple[str, ...] = ()
    lowest_limits: bool = False
    """Whether to ask the device for no more than the WebGPU standard guarantees."""
    keep_device: bool = False
    """Whether the device, with its compiled shaders, outlives the session. It lasts until the
    runner restarts. That saves time on many small models."""

    @property
    def webgpu_options(self) -> dict[str, str]:
        flags = {"enableInt64": self.enable_int64, "enableGraphCapture": self.graph_capture}
        options = {name: "1" for name, is_on in flags.items() if is_on}
        if self.lowest_limits:
            options["maxStorageBuffersPerShaderStage"] = "8"
            options["maxStorageBufferBindingSize"] = str(128 << 20)
        return options


class Entry(NamedTuple):
    """One model in a race. All have as many feeds."""

    path: Path
    setup: Setup
    feeds: Sequence[Feed]


@dataclasses.dataclass(frozen=True)
class Timing:
    """Milliseconds."""

    first: float
    """From opening the file to the first result, which includes compiling shaders."""
    median: float
    spread: float
    """The interquartile range."""

    @classmethod
    def of(cls, first: float, laps: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(laps, n=4)
        return cls(first, median, high - low)


class Runner(contextlib.ExitStack, abc.ABC):
    """It survives a crash of the runtime, which is a `RunError` like any other failure."""

    @abc.abstractmethod
    def describe(self, setup: Setup) -> str:
        """Name the provider, the release and the adapter. Raise `RunError` if one is missing."""

    @abc.abstractmethod
    def run(self, model: Path | bytes, setup: Setup, feeds: Sequence[Feed]) -> list[Outcome]:
        """Run each feed through one session. Raise `RunError` if the model does not load."""

    def outcomes(self, model: Path | bytes, setup: Setup, feeds: Sequence[Feed]) -> list[Outcome]:
        """Like `run`, but a model that does not load fails on every feed."""
        try:
            return self.run(model, setup, feeds)
        except RunError as error:
            return [error] * len(feeds)

    @abc.abstractmethod
    def restart(self) -> None:
        """Make the next job start from a fresh runtime."""

    def announce(self, outcome: str) -> None:
        """Tell a user who is watching somewhere else than the terminal."""

    @abc.abstractmethod
    def race(
        self,
        entries: Sequence[Entry],
        resident: Collection[str],
        rounds: int,
    ) -> list[list[Timing | RunError]]:
        """For each feed, run the models in turn, `rounds` times over.

        The inputs and outputs named in `resident` stay on the device.
        """
