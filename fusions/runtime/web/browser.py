"""A `Runner` whose work a page does."""

import contextlib
import itertools
import queue
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import onnx

from fusions.errors import RunError
from fusions.files.reader import data_locations
from fusions.providers.names import CPU, JS, WEBGPU
from fusions.providers.releases import WEB
from fusions.runtime import packages
from fusions.runtime.runner import TIMED_RUNS, Entry, Feed, Outcome, Runner, Setup, Timing
from fusions.runtime.web import chromium, frames
from fusions.runtime.web.server import Server

_BACKENDS = {
    CPU: ("wasm", "ort.wasm.min.mjs", "wasm"),
    JS: ("JSEP", "ort.all.min.mjs", "webgpu"),
    WEBGPU: ("native WebGPU", "ort.webgpu.min.mjs", "webgpu"),
}
"""For each provider: what people call it, the bundle that holds it, and its name there."""

_SILENCE_SECONDS = 60


class Browser(Runner):
    def __init__(
        self,
        package: Path,
        invite: Callable[[str], None] | None = None,
        patience: float | None = None,
    ) -> None:
        """Run in a Chromium of our own or, given `invite`, in whatever opens the address.

        A job that takes over `patience` seconds is given up.
        """
        super().__init__()
        self._package, self._invite, self._patience = package, invite, patience
        self._server = self.enter_context(Server())
        self._server.files |= {
            f"dist/{path.name}": path
            for pattern in ("*.mjs", "*.wasm")
            for path in (package / "dist").glob(pattern)
        }
        self._tab = self.enter_context(contextlib.ExitStack())
        self._has_ended: Callable[[], object] | None = None
        self._serial, self._named = itertools.count(), list[str]()

    def describe(self, setup: Setup) -> str:
        found = self._ask("describe", "Starting the runtime", session=self._session(b"", setup))
        where = f"{WEB} {packages.version_of(self._package)}, {found['browser']}"
        adapter = f", adapter {found['adapter']}" if found["adapter"] else ""
        return f"{_BACKENDS[setup.provider][0]} ({where}{adapter})"

    def run(self, model: Path | bytes, setup: Setup, feeds: Sequence[Feed]) -> list[Outcome]:
        title = f"Running {model.name if isinstance(model, Path) else 'a model'}"
        found: list[Any] = []
        while rest := feeds[len(found) :]:  # The page stops at a failure, and starts afresh.
            found += self._ask("run", title, session=self._session(model, setup), feeds=rest)
        return [RunError(each) if isinstance(each, str) else dict(each) for each in found]

    def load_errors(self, models: Sequence[bytes], setup: Setup) -> list[str | None]:
        """Return why each model does not load, or None if it does."""
        found: list[str | None] = []
        while sessions := [self._session(model, setup) for model in models[len(found) :]]:
            found += self._ask("load", "Loading models", session=sessions[0], sessions=sessions)
        return found

    def race(
        self,
        entries: Sequence[Entry],
        resident: Collection[str],
        rounds: int,
    ) -> list[list[Timing | RunError]]:
        sessions = [self._session(each.path, each.setup) for each in entries]
        feeds = [each.feeds for each in entries]
        turns = {"resident": list(resident), "rounds": rounds, "runs": TIMED_RUNS}
        found = self._ask(
            "race", "Timing", session=sessions[0], sessions=sessions, feeds=feeds, **turns
        )
        return [
            [RunError(each) if isinstance(each, str) else Timing.of(*each) for each in row]
            for row in found
        ]

    def restart(self) -> None:
        if self._has_ended:
            self._ask("restart", "Starting the runtime")

    def announce(self, outcome: str) -> None:
        """Show the outcome on the page, where a user who opened it is looking."""
        with contextlib.suppress(RunError):
            if self._invite and self._has_ended:
                self._ask("announce", outcome)

    def _session(self, model: Path | bytes, setup: Setup) -> dict[str, Any]:
        _, bundle, provider = _BACKENDS[setup.provider]
        locations = (data_locations(model) or ()) if isinstance(model, Path) else ()
        data = {each: Path(str(model)).parent / each for each in locations}
        return {
            "bundle": bundle,
            "provider": provider,
            "model": self._url(model),
            "data": {location: self._url(path) for location, path in data.items()},
            "optimize": setup.optimize,
            "int64": setup.enable_int64,
            "capture": setup.graph_capture,
            "negation": setup.graph_capture and self._url(_negation()),
            "fallback": setup.cpu_fallback or setup.graph_capture,
            "lowestLimits": setup.lowest_limits,
            "keepDevice": setup.keep_device,
        }

    def _url(self, content: Path | bytes) -> str:
        self._named.append(f"files/{next(self._serial)}")
        self._server.files[self._named[-1]] = content
        return self._named[-1]

    def _ask(self, task: str, title: str, **details: object) -> Any:
        self._open()
        job = {"task": task, "title": title, "patience": self._patience, **details}
        try:
            self._server.jobs.put(frames.encode(job))
            reply = frames.decode(self._await_reply())
        finally:
            while self._named:
                del self._server.files[self._named.pop()]
        if "error" in reply:
            raise RunError(" ".join(reply["error"].split()))
        return reply["result"]

    def _open(self) -> None:
        if self._has_ended is not None:
            return
        self._server.jobs, self._server.replies = queue.Queue(), queue.Queue()
        if self._invite is None:
            self._server.heard = time.monotonic()
            process = self._tab.enter_context(chromium.showing(self._server.address))
            self._has_ended = lambda: process.poll() is not None
        else:
            self._server.heard, self._has_ended = None, lambda: False
            self._invite(self._server.address)

    def _await_reply(self) -> bytes:
        while self._has_ended and not self._has_ended():
            with contextlib.suppress(queue.Empty):
                return self._server.replies.get(timeout=1)
            heard = self._server.heard
            if heard is not None and time.monotonic() - heard > _SILENCE_SECONDS:
                break
        self._tab.close()
        self._has_ended = None
        raise RunError("the browser crashed, or its page was closed")


def _negation() -> bytes:
    """A model through which the page gets buffers that the runtime owns."""
    text = '<ir_version: 8, opset_import: ["" : 13]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
    return onnx.parser.parse_model(text).SerializeToString()
