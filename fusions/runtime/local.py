"""A `Runner` on ONNX Runtime's Python package."""

from collections.abc import Collection, Sequence
from pathlib import Path

from fusions.errors import RunError
from fusions.runtime import bench, session
from fusions.runtime.child import Child
from fusions.runtime.runner import Entry, Feed, Outcome, Runner, Setup, Timing


class Local(Runner):
    def __init__(self, package: Path | None = None) -> None:
        """Use the installed runtime, or the one in the folder `package`."""
        super().__init__()
        self.child = self.enter_context(Child(package))

    def describe(self, setup: Setup) -> str:
        return self.child(session.describe, setup.provider)

    def run(self, model: Path | bytes, setup: Setup, feeds: Sequence[Feed]) -> list[Outcome]:
        return self.child(session.run, model, setup, feeds)

    def restart(self) -> None:
        self.child.stop()

    def race(
        self,
        entries: Sequence[Entry],
        resident: Collection[str],
        rounds: int,
    ) -> list[list[Timing | RunError]]:
        return self.child(bench.race, entries, resident, rounds)
