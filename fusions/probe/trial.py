"""Run a case on a device and on the CPU, before `optimize` and after it."""

import dataclasses
import enum
import re
from typing import NamedTuple

import numpy as np
import onnx

from fusions import interop
from fusions.analysis.facts import Facts
from fusions.api import optimize
from fusions.errors import RunError
from fusions.probe.case import Case
from fusions.providers.exposure import Exposure
from fusions.providers.hazard import Hazard
from fusions.providers.placement import Placement
from fusions.providers.profile import Profile
from fusions.providers.target import Target
from fusions.runtime.compare import TOLERANCES, difference
from fusions.runtime.places import Place
from fusions.runtime.runner import Feed, Outcome, Runner, Setup

_ROUNDINGS = 8
"""By how many roundings of its inputs a right result may be off, if that is over the tolerance."""


class Fault(NamedTuple):
    is_silent: bool
    detail: str

    def may_be(self, hazard: Hazard) -> bool:
        """A kernel that gives wrong values in one place may well stop in another."""
        return hazard.silent or not self.is_silent

    @property
    def symptom(self) -> str:
        """What is left of the detail without sizes and paths, so that like faults compare equal."""
        if self.is_silent:
            return "wrong values"
        message = re.split(
            r"Status Message: |ERROR_MESSAGE: | failed\. | was false\. ", self.detail
        )
        return " ".join(re.sub(r"\S*(/|::|\.cc)\S+|-?\b\d[\d,.]*|\0", "", message[-1]).split())[:60]


class Afterwards(enum.StrEnum):
    RIGHT = "right"
    NAMED = "left, with the cause"
    UNUSUAL = "left, as it needs an unusual input"
    FAULTY = "STILL FAULTY"


@dataclasses.dataclass
class Trial:
    """How the cases of one probe are run."""

    cpu: Runner
    device: Place
    profile: Profile
    target: Target
    """What `optimize` aims at."""

    def expected(self, case: Case) -> Feed | None:
        """Return None if the CPU rejects the case, or overflows on it."""
        feed = case.feed()
        wanted = self._on_cpu(case, feed)
        if isinstance(wanted, RunError):
            return None
        is_finite = all(np.isfinite(each).all() for each in wanted.values())
        return wanted if is_finite or not all(each.size for each in feed.values()) else None

    def fault(self, case: Case, wanted: Feed, model: onnx.ModelProto | None = None) -> Fault | None:
        """Run the case's own model on the device, or another in its place."""
        runner, setup = self.device
        (got,) = runner.outcomes((model or case.model).SerializeToString(), setup, [case.feed()])
        if isinstance(got, RunError):
            return Fault(is_silent=False, detail=str(got))
        for name in wanted:
            error, detail = difference(wanted[name], got[name])
            is_noise = np.isfinite(error) and _is_noise(wanted[name], got[name])
            if detail and not is_noise and error > self._rounding(case, wanted, name):
                return Fault(is_silent=True, detail=f"{name} {detail}")
        return None

    def hazards(self, model: onnx.ModelProto) -> list[Hazard]:
        """Return the hazards that this very release is known to have in a model."""
        loaded = interop.to_ir(model)
        target = Target(self.profile, [self.profile], adapter=self.target.adapter)
        exposure = Exposure(Placement(target, Facts(loaded)))
        return [each.hazard for node in loaded.graph for each in exposure.of(node)]

    def afterwards(
        self, case: Case, wanted: Feed, before: Fault | None
    ) -> tuple[Afterwards, Fault | None]:
        runtimes = list(map(str, self.target.runtimes))
        try:
            result = optimize(
                case.model, self.target.provider, runtime=runtimes, adapter=self.target.adapter
            )
        except Exception as error:  # A bug of ours is a finding like any other.
            return Afterwards.FAULTY, Fault(is_silent=False, detail=f"optimize raised {error!r}")
        fault = self.fault(case, wanted, result.model) if result.report.rewrites else before
        if fault is None:
            return Afterwards.RIGHT, None
        if before is not None and result.report.after.hazards:
            return Afterwards.NAMED, fault
        rare = (each for each in self.hazards(result.model) if each.rare and fault.may_be(each))
        return Afterwards.UNUSUAL if before and any(rare) else Afterwards.FAULTY, fault

    def _on_cpu(self, case: Case, feed: Feed) -> Outcome:
        model = (case.truth or case.model).SerializeToString()
        return self.cpu.outcomes(model, Setup(optimize=False), [feed])[0]

    def _rounding(self, case: Case, wanted: Feed, name: str) -> float:
        """Return the error that rounding explains, which is large where terms cancel."""
        if wanted[name].dtype.name not in TOLERANCES:
            return 0.0
        errors, generator = [0.0], np.random.default_rng(0)
        for _ in range(3):
            feed = {key: _nudged(content, generator) for key, content in case.feed().items()}
            if not isinstance(again := self._on_cpu(case, feed), RunError):
                errors.append(difference(wanted[name], again[name])[0])
        return _ROUNDINGS * max(each for each in errors if np.isfinite(each))


def _is_noise(want: np.ndarray, got: np.ndarray) -> bool:
    """Return whether all differences are mere roundings of the largest element."""
    if want.dtype.kind != "f" or not want.size:
        return False
    most = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(want, got, 0, 2 * np.finfo(want.dtype).eps * most, equal_nan=True)


def _nudged(content: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Move each float to one of its two neighbours."""
    if content.dtype.kind != "f":
        return content
    ends = generator.choice(np.array([-np.inf, np.inf], content.dtype), content.shape)
    return np.asarray(np.nextafter(content, ends))
