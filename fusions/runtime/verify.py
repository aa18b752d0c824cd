"""Run two models on the same inputs and compare every output."""

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions import conventions, files, interop
from fusions.errors import RunError
from fusions.files.folder import counterparts
from fusions.files.text import text_format_of
from fusions.interop import ModelLike
from fusions.providers.names import CPU
from fusions.providers.target import Target
from fusions.runtime.compare import difference
from fusions.runtime.locate import Culprit, Locator
from fusions.runtime.places import Invite, Place, Wishes, has_runtime, local
from fusions.runtime.precision import precisions
from fusions.runtime.reference import Feeds, Reference
from fusions.runtime.runner import Feed, Outcome, Setup

_NOISE_MARGIN = 3
"""How many times the original's own error on the provider the other model may have."""
_NOISIEST, _NOISIEST_QUANTIZED = 5, 0.3
"""Beyond this many times its tolerance, or this error if it is quantized, an original is wrong."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    same: bool
    summary: str
    error: float = 0.0
    """The largest relative error in any output."""
    culprit: Culprit | None = None
    """The first node of the original that the provider gets wrong, if there is one."""

    def __bool__(self) -> bool:
        return self.same


class BothWrong(RunError):
    """The provider gets the original wrong too, on every input."""

    def __init__(self, message: str, culprit: Culprit | None) -> None:
        super().__init__(message)
        self.culprit = culprit


def verify(
    original: ModelLike,
    other: ModelLike,
    ep: str | None = None,
    *,
    feeds: Feeds | None = None,
    tolerance: float | None = None,
    runtime: str | Sequence[str] = (),
    browser: bool | Invite = False,
    enable_int64: bool = False,
    graph_capture: bool = False,
) -> Verdict:
    """Compare `other` on a provider with `original` on the CPU. Both may be folders.

    Inputs are made up unless `feeds` gives them. With `browser`, the provider is that of
    onnxruntime-web in the installed Chrome; given a function, in whatever browser opens the
    address that it is called with. Raise `RunError` if nothing could be compared.
    """
    ep = ep or ("webgpu" if browser else None)
    target = Target.create(
        ep, runtime=runtime, enable_int64=enable_int64, graph_capture=graph_capture
    )
    pairs = {"": (original, other)}
    if interop.is_folder(original):
        pairs = {
            f"{name}: ": pair for name, pair in counterparts(Path(original), Path(other)).items()
        }
    verdicts: dict[str, list[Verdict]] = {title: [] for title in pairs}
    for place in Wishes(target, browser, interop.folders_of(original, other)).places():
        for title, (first, second) in pairs.items():
            with Verifier(first, second, place, feeds, tolerance) as verifier:
                verdicts[title].append(verifier.compare(second))
        place.runner.announce(_joined(verdicts).summary)
    return _joined(verdicts)


def _joined(verdicts: dict[str, list[Verdict]]) -> Verdict:
    every = [each for found in verdicts.values() for each in found]
    summary = "\n".join(title + each.summary for title in verdicts for each in verdicts[title])
    culprit = next(filter(None, (each.culprit for each in every)), None)
    return Verdict(all(every), summary, max(each.error for each in every), culprit)


class _Difference(NamedTuple):
    error: float
    fault: str | None


class Verifier(contextlib.ExitStack):
    """Holds an original's outputs, on inputs that suit both it and the model `like`."""

    def __init__(
        self,
        original: ModelLike,
        like: ModelLike,
        place: Place,
        feeds: Feeds | None = None,
        tolerance: float | None = None,
    ) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._runner, self._setup = place
            self.where = self._runner.describe(self._setup)
            self._lenient = dataclasses.replace(self._setup, cpu_fallback=True, graph_capture=False)
            self._original = as_file(original, self._folder / "original.onnx")
            model = files.load(self._original)
            _narrow_inputs(model, other := interop.to_ir(like))
            self._is_last_token = conventions.LAST_TOKEN in other.metadata_props
            self._precisions, self._tolerance = precisions(model), tolerance
            cpu = stack.enter_context(local()) if has_runtime() else self._runner
            unfused = [
                Place(cpu, Setup(optimize=False)),
                Place(self._runner, Setup(self._setup.provider, False)),
            ]
            self.reference = Reference(self._original, model, feeds, unfused)
            self.reference.outputs = list(map(self._as_promised, self.reference.outputs))
            self.push(stack.pop_all())

    def compare(self, other: ModelLike, *, unfinished: bool = False) -> Verdict:
        """`unfinished` marks a model that may still need the CPU, whatever the target says."""
        feeds, setup = self.reference.feeds, self._lenient if unfinished else self._setup
        try:
            outcomes = self._runner.run(as_file(other, self._folder / "other.onnx"), setup, feeds)
        except RunError as failure:
            return Verdict(False, f"The second model does not load on {self.where}: {failure}.")
        judged = [self._judge(index, outcome) for index, outcome in enumerate(outcomes)]
        if any(each.fault for each in judged):
            judged = [self._judge(i, outcome, self._own[i]) for i, outcome in enumerate(outcomes)]
        # Where both are wrong, the provider is at fault and the models may well be the same.
        usable = [i for i, each in enumerate(judged) if not (each.fault and self._fault_of(i))]
        for index in (index for index in usable if judged[index].fault):
            shapes = (f"{name}{list(np.shape(each))}" for name, each in [*feeds[index].items()][:4])
            error, fault = judged[index]
            return Verdict(False, f"On {self.where}, with {', '.join(shapes)}, {fault}.", error)
        if unfinished:
            return Verdict(True, "")
        remark, culprit = self._remark_on_original()
        if not any(self.reference.says_something(index) for index in usable):
            raise BothWrong(
                f"nothing was verified: both are wrong on {self.where}.{remark}", culprit
            )
        worst = max(judged[index].error for index in usable)
        return Verdict(True, self._summary(len(usable), worst) + remark, worst, culprit)

    def outcomes(self, other: ModelLike, feeds: Sequence[Feed]) -> list[Outcome]:
        return self._runner.outcomes(
            as_file(other, self._folder / "other.onnx"), self._setup, feeds
        )

    def _summary(self, count: int, worst: float) -> str:
        reference = self.reference
        summary = f"Verified on {self.where} with {count} sets of inputs"
        summary += f"; the largest relative error is {worst:.1e}."
        if unusable := len(reference.feeds) - count:
            summary += f" Not compared: {unusable} more, on which both are wrong there."
        if reference.random:
            summary += f" Random outputs were not compared: {', '.join(sorted(reference.random))}."
        if reference.void:
            summary += f" Always empty or not finite: {', '.join(reference.void)}."
        return summary

    def _remark_on_original(self) -> tuple[str, Culprit | None]:
        feeds = self.reference.feeds if self._setup.provider != CPU else []
        index = next((index for index in range(len(feeds)) if self._fault_of(index)), None)
        if index is None:
            return "", None
        remark = f" The original is itself wrong there: {self._fault_of(index)}."
        locator = Locator(
            files.load(self._original), feeds[index], self._on_cpu, self._there, self._folder
        )
        if (culprit := locator.culprit()) is not None:
            remark += f" The first node that goes wrong is {culprit.name!r} ({culprit.op})."
        return remark, culprit

    def _on_cpu(self, path: Path, feed: Feed) -> Outcome:
        try:
            return self.reference.run(path, [feed])[0]
        except RunError as error:
            return error

    def _there(self, path: Path, feed: Feed) -> Outcome:
        return self._runner.outcomes(path, self._lenient, [feed])[0]

    @functools.cached_property
    def _own(self) -> list[Outcome]:
        """What the original gives when it is run as the other model is."""
        runs = self._runner.outcomes(self._original, self._lenient, self.reference.feeds)
        return [each if isinstance(each, RunError) else self._as_promised(each) for each in runs]

    def _as_promised(self, outputs: Feed) -> Feed:
        """Keep what the other model says that it returns."""
        if not self._is_last_token or conventions.LOGITS not in outputs:
            return outputs
        return {**outputs, conventions.LOGITS: outputs[conventions.LOGITS][:, -1:]}

    def _fault_of(self, index: int) -> str | None:
        """Say how the original goes wrong on the provider, beyond what its rounding explains."""
        own = self._own[index]
        return (
            f"it fails: {own}" if isinstance(own, RunError) else self._judge(index, own, own).fault
        )

    def _judge(self, index: int, got: Outcome, own: Outcome | None = None) -> _Difference:
        wanted = self.reference.outputs[index]
        if isinstance(got, RunError):
            return _Difference(math.inf, f"the second model fails: {got}")
        if list(wanted) != list(got):
            return _Difference(math.inf, f"the outputs are {list(got)}, not {list(wanted)}")
        worst = 0.0
        for name in (name for name in wanted if name not in self.reference.random):
            error, fault = difference(wanted[name], got[name], self._allowed(name, wanted, own))
            if fault:
                return _Difference(error, f"output {name!r} {fault}")
            worst = max(worst, error)
        return _Difference(worst, None)

    def _allowed(self, name: str, wanted: Feed, own: Outcome | None) -> float:
        """A deep or a quantized model magnifies rounding, and the original shows by how much."""
        usual, is_quantized = self._precisions[name]
        if self._tolerance is not None or own is None or isinstance(own, RunError):
            return usual if self._tolerance is None else self._tolerance
        noise = difference(wanted[name], own[name])[0]
        is_noise = noise <= (_NOISIEST_QUANTIZED if is_quantized else _NOISIEST * usual)
        return max(usual, _NOISE_MARGIN * noise) if is_noise else usual


def as_file(model: ModelLike, spare: Path) -> Path:
    """The runtime reads only binary files, and follows no links to data files."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path and path.is_file() and not path.is_symlink() and not text_format_of(path):
        return path
    files.save(interop.to_ir(model), spare)
    return spare


def _narrow_inputs(model: ir.Model, other: ir.Model) -> None:
    """Take over the sizes that the other model has fixed, and what it assumes."""
    if conventions.CAPACITY in other.metadata_props:
        raise RunError(
            "nothing was verified: a captured decoder takes its cache in place, which the original "
            "cannot; verify a result that was made without --graph-capture"
        )
    if conventions.is_unpadded(other):
        model.metadata_props[conventions.ASSUMES] = conventions.NO_PADDING
    shapes = {value.name: value.shape for value in other.graph.inputs}
    for value in model.graph.inputs:
        fixed = shapes.get(value.name)
        if fixed is not None and value.shape is not None and len(fixed) == len(value.shape):
            value.shape = ir.Shape(
                [a if isinstance(a, int) else b for a, b in zip(fixed, value.shape)]
            )
