"""Many trials, in several processes, and what they found."""

import contextlib
import dataclasses
import multiprocessing
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from fusions.errors import OptionError, RunError
from fusions.probe.case import Case
from fusions.probe.dice import Dice
from fusions.probe.generator import Generator
from fusions.probe.shrink import shrunk
from fusions.probe.trial import Afterwards, Fault, Trial
from fusions.providers.loaders import loader_of
from fusions.providers.profiles import profile_of
from fusions.providers.releases import Release, release_of_plugin
from fusions.providers.target import Target
from fusions.runtime.places import Invite, Place, Wishes, local
from fusions.runtime.runner import Feed, Outcome

_PATIENCE_SECONDS = 40
_NEGATION = '<ir_version: 8, opset_import: ["" : 13]> g (T[4] x) => (T[4] y) { y = Neg(x) }'


@dataclasses.dataclass(frozen=True)
class Plan:
    ep: str = "webgpu"
    runtime: str | None = None
    browser: bool | Invite = False
    adapter: str = "any"
    cases: int = 500
    seed: int = 0
    ops: Sequence[str] = ()
    optimize: bool = False
    shrink: bool = True
    seconds: float | None = None
    """After which no further case is begun."""


class Kind(NamedTuple):
    """What the failures that are listed together have in common."""

    op: str
    symptom: str
    hazards: tuple[str, ...]
    afterwards: Afterwards | None

    @property
    def is_news(self) -> bool:
        """Whether `fusions` does not know of it, or leaves it in a result without a word."""
        return not self.hazards or self.afterwards is Afterwards.FAULTY


class Sample(NamedTuple):
    text: str
    detail: str


@dataclasses.dataclass
class Findings:
    where: str = ""
    uncovered: Sequence[str] = ()
    compared: Counter[str] = dataclasses.field(default_factory=Counter)
    """By operator."""
    rejected: Counter[str] = dataclasses.field(default_factory=Counter)
    """The cases that the CPU rejects, or overflows on."""
    passing: Counter[str] = dataclasses.field(default_factory=Counter)
    """The cases that fail only on a device that has run others."""
    failures: Counter[Kind] = dataclasses.field(default_factory=Counter)
    samples: dict[Kind, Sample] = dataclasses.field(default_factory=dict)

    def include(self, other: "Findings") -> None:
        self.where, self.uncovered = other.where, other.uncovered
        self.compared += other.compared
        self.rejected += other.rejected
        self.passing += other.passing
        self.failures += other.failures
        for kind, sample in other.samples.items():
            self.samples[kind] = min(sample, self.samples.get(kind, sample), key=_length)


def probe(plan: Plan, jobs: int = 1, progress: Callable[[str], None] = lambda _: None) -> Findings:
    """The cases depend on the seed alone, whatever the number of jobs."""
    if jobs == 1:
        return _share(plan, range(plan.cases), progress)
    total, shares = Findings(), [range(first, plan.cases, jobs) for first in range(jobs)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(_share, plan, share) for share in shares]:
            total.include(future.result())
    return total


def _share(
    plan: Plan, numbers: range, progress: Callable[[str], None] = lambda _: None
) -> Findings:
    deadline = time.monotonic() + (plan.seconds or float("inf"))
    with _campaign(plan) as campaign:
        for number in numbers:
            if time.monotonic() > deadline:
                break
            campaign.try_one(f"{plan.seed} {number}")
            progress(f"case {number + 1}, {campaign.findings.failures.total()} failures")
        return campaign.findings


@contextlib.contextmanager
def _campaign(plan: Plan) -> Iterator["_Campaign"]:
    target = Target.create(plan.ep, runtime=plan.runtime or (), adapter=plan.adapter)
    if not target.is_browser:
        raise OptionError("the probe is for --ep webgpu and --ep js")
    wishes = Wishes(target, plan.browser, patience=_PATIENCE_SECONDS)
    with local() as cpu, contextlib.closing(wishes.places()) as places:
        runner, setup = next(places)
        device = Place(runner, dataclasses.replace(setup, lowest_limits=True, keep_device=True))
        where = runner.describe(device.setup)
        profile = profile_of(setup.provider).at(_release(where))
        yield _Campaign(plan, Trial(cpu, device, profile, target), where)


class _Campaign:
    def __init__(self, plan: Plan, trial: Trial, where: str) -> None:
        self._plan, self._trial = plan, trial
        table, release = trial.profile.whole_table(), trial.profile.release
        assert table is not None and release is not None
        opset, fp16 = loader_of(release).opset, has_fp16(trial.device)
        self._generator = Generator(table, opset, fp16=fp16, only=plan.ops)
        self.findings = Findings(where if fp16 else f"{where}, no fp16", self._generator.uncovered)

    def try_one(self, seed: str) -> None:
        findings, kind, dice = self.findings, self._generator.kind(seed), Dice(seed)
        op = kind.rpartition(".")[2]
        case = self._generator.case(kind, dice)
        if (wanted := self._trial.expected(case)) is None:
            findings.rejected[op] += 1
            return
        findings.compared[op] += 1
        if (failure := self._failure(op, case, wanted)) is None:
            return
        found, fault = failure
        findings.failures[found] += 1
        if found not in findings.samples:
            findings.samples[found] = Sample(case.text, fault.detail)
            if self._plan.shrink and found.is_news:
                shrunk(dice.rolled, partial(self._replay, kind, found))

    def _failure(self, op: str, case: Case, wanted: Feed) -> tuple[Kind, Fault] | None:
        """Cases share a device, and so its shaders. What is news must also fail on a fresh one."""
        failure = self._outcome(op, case, wanted)
        if failure is None or not failure[0].is_news:
            return failure
        self._trial.device.runner.restart()
        again = self._outcome(op, case, wanted)
        self.findings.passing[op] += again is None or not again[0].is_news
        return again

    def _outcome(self, op: str, case: Case, wanted: Feed) -> tuple[Kind, Fault] | None:
        fault, afterwards = self._trial.fault(case, wanted), None
        known = self._trial.hazards(case.model) if fault else []
        hazards = tuple(each.name for each in known if fault and fault.may_be(each))
        if self._plan.optimize:
            afterwards, remaining = self._trial.afterwards(case, wanted, fault)
            fault = remaining or fault
        return fault and (Kind(op, fault.symptom, hazards, afterwards), fault)

    def _replay(self, kind: str, found: Kind, script: list[int]) -> list[int] | None:
        dice = Dice(script=script)
        case = self._generator.case(kind, dice)
        wanted = self._trial.expected(case)
        failure = None if wanted is None else self._failure(found.op, case, wanted)
        if failure is None or failure[0] != found:
            return None
        self.findings.samples[found] = Sample(case.text, failure[1].detail)
        return dice.rolled


def has_fp16(device: Place) -> bool:
    """Raise `RunError` if the device runs nothing at all."""

    def negated(name: str, dtype: type) -> Outcome:
        model = onnx.parser.parse_model(_NEGATION.replace("T", name)).SerializeToString()
        return device.runner.outcomes(model, device.setup, [{"x": np.ones(4, dtype)}])[0]

    if isinstance(failure := negated("float", np.float32), RunError):
        raise failure
    outcome = negated("float16", np.float16)
    return not isinstance(outcome, RunError) and bool((outcome["y"] == -1).all())


def _release(where: str) -> Release:
    """Read the runtime's release from a runner's description of itself."""
    if plugin := re.search(r"plugin (\d+\.\d+)", where):
        return release_of_plugin(plugin[1])
    found = re.search(r"onnxruntime\S* (\d+\.\d+)", where)
    assert found is not None
    return Release.of(found[1])


def _length(sample: Sample) -> int:
    return len(sample.text)
