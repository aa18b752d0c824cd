"""Run two models on the same inputs and compare every output."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions import files, interop
from fusions.analysis.operators import RANDOM
from fusions.errors import RunError
from fusions.files.text import text_format_of
from fusions.graph import Type, bodies, operand, walk
from fusions.interop import ModelLike
from fusions.providers.names import CPU, JS, short
from fusions.providers.target import Target
from fusions.runtime import session
from fusions.runtime.child import Child
from fusions.runtime.compare import TOLERANCES, difference
from fusions.runtime.feeds import UNUSUAL, USUAL, make_feed
from fusions.runtime.session import Feed, Setup

Feeds = Sequence[Mapping[str, Any]]

_NOISE_MARGIN, _NOISIEST = 3, 0.1
_QUANTIZES = re.compile("Quant|NBits")


@dataclasses.dataclass(frozen=True)
class Verdict:
    same: bool
    summary: str
    error: float = 0.0
    """The largest relative error in any output."""

    def __bool__(self) -> bool:
        return self.same


def verify(
    original: ModelLike,
    other: ModelLike,
    ep: str | None = None,
    *,
    feeds: Feeds | None = None,
    tolerance: float | None = None,
    enable_int64: bool = False,
    graph_capture: bool = False,
) -> Verdict:
    """Compare `other` on a provider with `original` on the CPU.

    Inputs are made up unless `feeds` gives them. Raise `RunError` if the original cannot be run.
    """
    target = Target.create(ep, enable_int64=enable_int64, graph_capture=graph_capture)
    with Verifier(original, other, target, feeds, tolerance) as verifier:
        return verifier.compare(other)


def setup_for(target: Target) -> Setup:
    """JSEP exists only in a browser, so its models are run on the CPU provider."""
    provider = CPU if target.provider in (None, JS) else target.provider
    return Setup(
        provider or CPU,
        enable_int64=target.enable_int64,
        graph_capture=target.graph_capture,
        cpu_fallback=target.cpu_fallback or provider == CPU,
    )


class Verifier(contextlib.ExitStack):
    """Holds an original's outputs, on inputs that suit both it and the model `like`."""

    def __init__(
        self,
        original: ModelLike,
        like: ModelLike,
        target: Target,
        feeds: Feeds | None = None,
        tolerance: float | None = None,
    ) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            self._child = stack.enter_context(Child())
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._setup, self._original = setup_for(target), self._as_file(original, "original")
            model = files.load(self._original)
            _narrow_inputs(model, interop.to_ir(like))
            self._tolerance = tolerance or _coarsest_tolerance(model)
            self._is_quantized = any(_QUANTIZES.search(n.op_type) for n in walk(model.graph))
            self._feeds, self._wanted = self._run_original(model, feeds)
            self._random = self._random_outputs(model)
            self.push(stack.pop_all())

    def compare(self, other: ModelLike, *, unfinished: bool = False) -> Verdict:
        """`unfinished` marks a model that may still need the CPU, whatever the target says."""
        setup = self._setup
        if unfinished:
            setup = dataclasses.replace(setup, cpu_fallback=True, graph_capture=False)
        where = short(setup.provider)
        self._child(session.check_available, setup.provider)
        try:
            outcomes = self._child(session.run, self._as_file(other, "other"), setup, self._feeds)
        except RunError as failure:
            return Verdict(False, f"The second model does not load on {where}: {failure}.")
        judged = [self._judge(*pair, self._tolerance) for pair in zip(self._wanted, outcomes)]
        in_doubt = any(0 < error < math.inf and fault for error, fault in judged)
        noises = self._noises if in_doubt else [0.0] * len(judged)
        most = _NOISIEST if self._is_quantized else self._tolerance or TOLERANCES["float32"]
        usable = [index for index, each in enumerate(noises) if each <= most]
        if not usable:
            itself = f"the original itself is off by {min(noises):.2g}"
            raise RunError(f"nothing was verified: run on {where}, {itself}")
        noise = max(noises[index] for index in usable) if self._is_quantized else 0
        for feed, (error, fault) in ((self._feeds[index], judged[index]) for index in usable):
            if fault and not 0 < error <= _NOISE_MARGIN * noise:
                shapes = (f"{name}{list(np.shape(feed[name]))}" for name in list(feed)[:4])
                return Verdict(False, f"On {where}, with {', '.join(shapes)}, {fault}.", error)
        worst = max(judged[index][0] for index in usable)
        summary = f"Verified on {where} with {len(usable)} sets of inputs"
        summary += f"; the largest relative error is {worst:.1e}."
        if noise:
            summary += f" The original itself is off by {noise:.1e} there."
        if unusable := len(judged) - len(usable):
            summary += f" Not compared: {unusable} more, on which the original is wrong there."
        if self._random:
            summary += f" Random outputs were not compared: {', '.join(sorted(self._random))}."
        return Verdict(True, summary, worst)

    def _as_file(self, model: ModelLike, name: str) -> Path:
        """The runtime reads only binary files, and follows no links to data files."""
        path = Path(model) if isinstance(model, str | os.PathLike) else None
        if path and path.is_file() and not path.is_symlink() and not text_format_of(path):
            return path
        files.save(interop.to_ir(model), self._folder / f"{name}.onnx")
        return self._folder / f"{name}.onnx"

    def _run_original(self, model: ir.Model, given: Feeds | None) -> tuple[list[Feed], list[Feed]]:
        failure = None
        for sizes in (USUAL, UNUSUAL) if given is None else ((),):
            feeds = [dict(each) for each in given or ()]
            feeds += [make_feed(model, each, seed) for seed, each in enumerate(sizes)]
            try:
                outcomes = self._reference(feeds)
            except RunError as error:
                raise RunError(
                    f"nothing was verified: the original does not load: {error}"
                ) from error
            good = [(f, o) for f, o in zip(feeds, outcomes) if not isinstance(o, RunError)]
            failure = failure or next((o for o in outcomes if isinstance(o, RunError)), None)
            if good and not (given and failure):
                return [feed for feed, _ in good], [outputs for _, outputs in good]
        hint = "" if given else " (inputs were made up; give your own with --inputs)"
        raise RunError(f"nothing was verified: the original does not run{hint}: {failure}")

    def _reference(self, feeds: list[Feed]) -> list[Feed | RunError]:
        """Run the original on the CPU or, if it has operators that only the provider has, there."""
        try:
            return self._child(session.run, self._original, Setup(optimize=False), feeds)
        except RunError:
            if self._setup.provider == CPU:
                raise
            return self._child(
                session.run, self._original, Setup(self._setup.provider, False), feeds
            )

    def _random_outputs(self, model: ir.Model) -> set[str]:
        draws = (n for graph in bodies(model) for n in walk(graph) if n.op_type in RANDOM)
        if not any(node.op_type != "Dropout" or operand(node, 2) for node in draws):
            return set()
        runs = self._reference(self._feeds * 2)[len(self._feeds) :]
        random = {
            name
            for first, again in zip(self._wanted, runs)
            for name in first
            if isinstance(again, RunError) or difference(first[name], again[name], 1e-12)[1]
        }
        if random == self._wanted[0].keys():
            raise RunError("nothing was verified: every output of the original is random")
        return random

    def _judge(
        self, wanted: Feed, got: Feed | RunError, tolerance: float | None
    ) -> tuple[float, str | None]:
        if isinstance(got, RunError):
            return 0.0, f"the second model fails: {got}"
        if list(wanted) != list(got):
            return 0.0, f"the outputs are {list(got)}, not {list(wanted)}"
        worst = 0.0
        for name in (name for name in wanted if name not in self._random):
            error, fault = difference(wanted[name], got[name], tolerance)
            if fault:
                return error, f"output {name!r} {fault}"
            worst = max(worst, error)
        return worst, None

    @functools.cached_property
    def _noises(self) -> list[float]:
        """For each feed, how far the original, run as the other is, is from its reference.

        Rounding moves a quantized model by whole steps, however it is run.
        """
        setup = dataclasses.replace(self._setup, cpu_fallback=True, graph_capture=False)
        try:
            outcomes = self._child(session.run, self._original, setup, self._feeds)
        except RunError:
            return [0.0] * len(self._feeds)
        return [self._judge(*pair, math.inf)[0] for pair in zip(self._wanted, outcomes)]


def _narrow_inputs(model: ir.Model, other: ir.Model) -> None:
    """Take over the sizes that the other model has fixed."""
    shapes = {value.name: value.shape for value in other.graph.inputs}
    for value in model.graph.inputs:
        fixed = shapes.get(value.name)
        if fixed is not None and value.shape is not None and len(fixed) == len(value.shape):
            value.shape = ir.Shape(
                [a if isinstance(a, int) else b for a, b in zip(fixed, value.shape)]
            )


def _coarsest_tolerance(model: ir.Model) -> float | None:
    """A model that computes in fp16 is only as exact as that, whatever its outputs' type."""
    types: set[int | None] = {value.dtype for value in model.graph.initializers.values()}
    types |= {n.attributes.get_int("to") for n in walk(model.graph) if n.op_type == "Cast"}
    return TOLERANCES["float16"] if Type.FLOAT16 in types else None
