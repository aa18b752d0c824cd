"""Run a model on sample inputs, to learn what its conversion must preserve."""

import contextlib
import dataclasses
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fusions import files, interop
from fusions.analysis.facts import Facts
from fusions.analysis.masks import MASKED
from fusions.conventions import IDS, caches
from fusions.errors import RunError
from fusions.graph import FP16_MAX, Array, Type, is_used, walk
from fusions.installed import onnxruntime
from fusions.lossy import samples, statistics
from fusions.lossy.matrices import Matrix
from fusions.lossy.rounding import Feedback
from fusions.lossy.taps import Taps
from fusions.pipeline import Progress
from fusions.runtime.child import Child
from fusions.runtime.feeds import make_feed
from fusions.runtime.reference import Feeds
from fusions.runtime.runner import Feed, Setup

_TEXTS, _FEW_TEXTS, _TOGETHER = 48, 8, 4
_FIRST_SEED = 100
"""Past those of the inputs on which a result is measured."""
_TRIAL_TOKENS = 32
_ROOM, _ROOM_IF_MADE_UP = 2, 8
"""By what factor real values may exceed those that were seen."""
_FAINT = 2.0**-10
"""A tensor whose largest element is below this has most of its others among the denormals."""

Key = tuple[ir.Graph | None, str | None]
"""A value's replacement has the same."""


class Calibration(contextlib.ExitStack):
    """The model runs in a child process. Its statistics stay in files."""

    def __init__(self, facts: Facts, given: Feeds | None, setup: Setup, progress: Progress) -> None:
        super().__init__()
        onnxruntime()
        self._facts, self._model, self._setup, self._progress = facts, facts.model, setup, progress
        self._given, self._writer = given, None if given else samples.Writer.of(facts.model)
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._child, self._serial = self.enter_context(Child()), itertools.count()
        self._feeds: list[Feed] = []
        self._peaks: dict[Key, float] = {}
        self._sums: dict[ir.Value, Path] = {}
        self._rows: dict[ir.Value, int] = {}

    @property
    def source(self) -> str | None:
        if not self._feeds:
            return None
        return (
            "given inputs" if self._given else "sampled text" if self._writer else "made-up inputs"
        )

    @property
    def _is_real(self) -> bool:
        return bool(self._given or self._writer)

    def observe(self, *, ranges: bool, products: Sequence[ir.Node]) -> RunError | None:
        """Measure the range of every tensor, and how the inputs of some products vary together.

        Return the failure if the model takes no made-up inputs.
        """
        try:
            real = self._real_inputs(thorough=bool(products))
            observe = partial(self._observe, *self._tapped(ranges, products))
            for number, feed in enumerate(real, 1):
                self._progress(f"calibrate, {number} of {len(real)}")
                observe(feed)
        except RunError as error:
            raise RunError(f"the model cannot be calibrated: {error}") from error
        has_branches = any(node.op_type == "If" for node in walk(self._model.graph))
        if real and not has_branches:
            return None
        return self._make_up(observe)

    def _make_up(self, observe: Callable[[Feed], None]) -> RunError | None:
        failure, had = None, len(self._feeds)
        for sizes in samples.sizes(self._model):
            for number, each in enumerate(sizes, 1):
                self._progress(f"calibrate, {number} of {len(sizes)}")
                try:
                    observe(make_feed(self._model, each, _FIRST_SEED + number))
                except RunError as error:
                    failure = failure or error
            if len(self._feeds) > had:
                break
        return None if self._feeds else failure

    def peak(self, value: ir.Value) -> float:
        return self._peaks.get((value.graph, value.name), 0)

    def may_leave_fp16(self, value: ir.Value) -> bool:
        """So may any value that no run has shown."""
        peak = self._peaks.get((value.graph, value.name), math.inf)
        room = _ROOM if self._is_real else _ROOM_IF_MADE_UP
        is_mask = math.isclose(peak, -MASKED, rel_tol=0.01)
        return not (peak == 0 or is_mask or _FAINT <= peak <= FP16_MAX / room)

    def feedback(self, matrix: Matrix) -> Feedback | None:
        sources = dict.fromkeys(node.inputs[0] for node in matrix.products)
        seen = [value for value in sources if value is not None and self._rows.get(value)]
        if not seen:
            return None
        moments = np.sum([np.load(self._sums[value]) for value in seen], 0)
        # Made-up inputs show which channels are strong, but their correlations mislead.
        return Feedback.of(moments, sum(self._rows[value] for value in seen) * self._is_real)

    def harms(
        self, changes: Mapping[Matrix, Callable[[], Array]]
    ) -> Iterator[tuple[Matrix, float]]:
        """Yield how far the outputs move when each matrix alone is changed."""
        main, clone = self._model.graph, interop.to_ir(self._model)
        changes = {each: get for each, get in changes.items() if each.value.graph is main}
        names = dict.fromkeys(each.value.name or "" for each in changes)
        clone.graph.inputs.extend(clone.graph.initializers[name] for name in names)
        clone.ir_version = max(clone.ir_version, 4)
        path, feeds = self._saved(clone), self._trial()
        outputs = [v.name or "" for v in main.outputs if v.name not in caches(self._model)]
        self._child(statistics.remember, path, self._setup, feeds, outputs)
        for number, (matrix, get) in enumerate(changes.items(), 1):
            self._progress(f"weigh layer {number} of {len(changes)}")
            changed = {matrix.value.name or "": get() if matrix.by_output else get().T}
            yield matrix, self._child(statistics.harm, path, self._setup, feeds, changed)

    def _trial(self) -> list[Feed]:
        if self._writer is None:
            return self._feeds[:1]
        return [self._writer.feed(self._feeds[0][IDS][:2, :_TRIAL_TOKENS])]

    def _real_inputs(self, thorough: bool) -> list[Feed]:
        if self._writer is None:
            return list(map(dict, self._given or ()))
        self._progress("sample text")
        path, count = self._saved(interop.to_ir(self._model)), _TEXTS if thorough else _FEW_TEXTS
        texts = self._child(samples.write, path, self._setup, self._writer, count, 0)
        return list(map(self._writer.feed, np.split(texts, count // _TOGETHER)))

    def _tapped(
        self, ranges: bool, products: Sequence[ir.Node]
    ) -> tuple[Path, dict[str, Key], dict[str, ir.Value]]:
        clone = interop.to_ir(self._model)
        twins = dict(zip(walk(self._model.graph), walk(clone.graph)))
        taps, peaks, sums = Taps(clone), dict[str, Key](), dict[str, ir.Value]()
        wanted = set(products)
        for node, twin in twins.items():
            if not taps.reaches(twin.graph):
                continue
            for value, copy in zip(node.outputs, twin.outputs) if ranges else ():
                if is_used(value) and self._facts[value].dtype == Type.FLOAT:
                    peaks[taps.peak(copy, twin)] = value.graph, value.name
            if node in wanted and (source := node.inputs[0]) and source not in self._sums:
                self._sums[source] = self._folder / f"{len(self._sums)}.npy"
                sums[taps.first_input(twin)] = source
        return self._saved(clone), peaks, sums

    def _observe(
        self, path: Path, peaks: dict[str, Key], sums: dict[str, ir.Value], feed: Feed
    ) -> None:
        unfused = dataclasses.replace(self._setup, optimize=False)
        where = {name: self._sums[value] for name, value in sums.items()}
        seen, counts = self._child(statistics.observe, path, unfused, feed, list(peaks), where)
        self._feeds.append(feed)
        for key, peak in zip(peaks.values(), seen):
            if peak is not None:
                self._peaks[key] = float(np.fmax(self._peaks.get(key, 0), peak))
        for value, count in zip(sums.values(), counts):
            self._rows[value] = self._rows.get(value, 0) + count

    def _saved(self, model: ir.Model) -> Path:
        """Only one model is in memory, and on disk, at a time."""
        self._child.stop()
        for old in self._folder.glob("*.onnx*"):
            old.unlink()
        files.save(model, path := self._folder / f"{next(self._serial)}.onnx", external_data=True)
        return path
