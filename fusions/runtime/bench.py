"""Time models side by side on the user's own device."""

import time
import timeit
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fusions.errors import RunError
from fusions.providers.names import WEBGPU
from fusions.runtime.runner import TIMED_RUNS, Entry, Feed, Setup, Timing
from fusions.runtime.session import Bound, open_session


def race(
    entries: Sequence[Entry],
    resident: Collection[str],
    rounds: int,
) -> list[list[Timing | RunError]]:
    """For each feed, run the models in turn, `rounds` times over. For a `Child` to call."""
    entrants = [_Entrant(path, setup, resident) for path, setup, _ in entries]
    outcomes = []
    for feeds in zip(*(each.feeds for each in entries)):
        ready = [entrant for entrant, feed in zip(entrants, feeds) if entrant.start(feed)]
        for turn in range(rounds):
            for entrant in ready[:: -1 if turn % 2 else 1]:
                entrant.take_turn()
        outcomes.append([entrant.outcome() for entrant in entrants])
    return outcomes


class _Entrant:
    def __init__(self, path: Path, setup: Setup, resident: Collection[str]) -> None:
        self._path, self._setup, self._resident = path, setup, resident
        self._session: Any = None

    def start(self, feed: Feed) -> bool:
        self._laps: list[float] = []
        self._failure: RunError | None = None
        start, setup = time.perf_counter(), self._setup
        try:
            self._session = self._session or open_session(self._path, setup)
            self._run: Callable[[], object] = partial(self._session.run, None, feed)
            if setup.provider == WEBGPU and (self._resident or setup.graph_capture):
                bound = Bound(self._session, feed, self._resident, captured=setup.graph_capture)
                self._run = partial(bound.run, feed)
            self._run()
        except Exception as error:  # The runtime's errors share no narrower base.
            self._failure = RunError.caused_by(error)
        self._first = 1000 * (time.perf_counter() - start)
        return self._failure is None

    def take_turn(self) -> None:
        self._run()  # Untimed: the model before may have left the GPU idle, or threads spinning.
        self._laps += [
            1000 * each for each in timeit.repeat(self._run, number=1, repeat=TIMED_RUNS)
        ]

    def outcome(self) -> Timing | RunError:
        return self._failure or Timing.of(self._first, self._laps)
