"""Time models side by side on the user's own device."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir

from fusions.errors import RunError
from fusions.providers.names import WEBGPU
from fusions.runtime.feeds import Sizes
from fusions.runtime.session import Bound, Feed, Setup, open_session

_WARM_UP = 3


@dataclasses.dataclass(frozen=True)
class Timing:
    """Milliseconds."""

    first: float
    """From opening the file to the first result, which includes compiling shaders."""
    median: float
    spread: float
    """The interquartile range."""


def caches(model: ir.Model) -> list[str]:
    """Name the key and value caches, which an application would keep on the device."""
    interface = (*model.graph.inputs, *model.graph.outputs)
    return [
        value.name
        for value in interface
        if value.name and value.name.startswith(("past", "present")) and len(value.shape or ()) == 4
    ]


def usual_sizes(model: ir.Model, named: Mapping[str, int]) -> Sizes:
    decodes = any(value.name in caches(model) for value in model.graph.inputs)
    return Sizes(tokens=1 if decodes else 128, past=64, padded=False, named=named)


def race(
    entries: Sequence[tuple[Path, Setup]], feed: Feed, resident: Collection[str], rounds: int
) -> list[Timing | RunError]:
    """Run each model in turn, `rounds` times over. For a `Child` to call."""
    runners: dict[int, Callable[[], object]] = {}
    outcomes: dict[int, float | RunError] = {}
    for index, (path, setup) in enumerate(entries):
        start = time.perf_counter()
        try:
            runner = _runner(path, setup, feed, resident)
            runner()
        except Exception as error:  # The runtime's errors share no narrower base.
            outcomes[index] = RunError(" ".join(str(error).split()))
        else:
            runners[index], outcomes[index] = runner, 1000 * (time.perf_counter() - start)
    samples: dict[int, list[float]] = {index: [] for index in runners}
    for turn in range(_WARM_UP + max(rounds, 2)):
        for index, runner in list(runners.items())[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            runner()
            samples[index].append(1000 * (time.perf_counter() - start))
    return [
        first if isinstance(first, RunError) else _timing(first, samples[index][_WARM_UP:])
        for index, first in outcomes.items()
    ]


def _runner(
    path: Path, setup: Setup, feed: Feed, resident: Collection[str]
) -> Callable[[], object]:
    session = open_session(path, setup)
    if setup.provider == WEBGPU and (resident or setup.graph_capture):
        return partial(Bound(session, feed, resident, captured=setup.graph_capture).run, feed)
    return partial(session.run, None, feed)


def _timing(first: float, samples: list[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4)
    return Timing(first, median, high - low)
