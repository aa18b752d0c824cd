"""For each hazard, `faults/` holds a small model that has it."""

import re
from typing import NamedTuple

from helpers import ROOT

from fusions import interop
from fusions.analysis.facts import Facts
from fusions.errors import RunError
from fusions.probe.case import Case
from fusions.providers import history, names
from fusions.providers.exposure import Exposure
from fusions.providers.hazard import Answer, Hazard, Way
from fusions.providers.placement import Placement
from fusions.providers.profiles import PROFILES
from fusions.providers.releases import PYTHON, WEB, Release
from fusions.providers.target import Target
from fusions.runtime import session
from fusions.runtime.compare import difference
from fusions.runtime.runner import Setup


class Sample(NamedTuple):
    provider: str
    hazard: Hazard

    def __str__(self):
        return f"{names.short(self.provider)}/{self.hazard.name}"

    @property
    def text(self):
        return (ROOT / "tests" / "faults" / f"{self}.onnxtxt").read_text()

    @property
    def case(self):
        return Case.parse(self.text)

    @property
    def needs_capture(self):
        return self.hazard.name.endswith("under-capture")

    @property
    def needs_other_adapter(self):
        return "# Some adapters compute it rightly." in self.text

    @property
    def depends_on_adapter(self):
        return "# Some adapters compute it rightly" in self.text

    @property
    def needs_older_plugin(self):
        """Other forms may fail still, so its hazard has not been ended."""
        return "# Plugin 0.6 computes this model rightly." in self.text

    @property
    def is_repaired(self):
        """Whether `optimize` is to take the hazard out of the sample."""
        (found,) = {
            each.answer for each in self._findings(self.case.model) if each.hazard is self.hazard
        }
        is_likely = found is Answer.YES or not self.hazard.rare
        return (
            is_likely
            and bool({*self.hazard.ways} - {Way.CPU_ONLY, Way.STOPPED})
            and self.provider != names.CPU
        )

    def last_release(self, package=None):
        """Return the newest release that has the hazard, of one package or of any."""
        sources = history.shipped(self.provider).sources
        known = (Release.of(each) for each in sources if package in (None, *sources[each]))
        return max(filter(self.hazard.releases.covers, known), default=None)

    @property
    def runtime(self):
        package = WEB if self.last_release(WEB) == self.last_release() else PYTHON
        return f"{package}@{self.last_release()}"

    def hazards_in(self, model, release=None):
        return [each.hazard for each in self._findings(model, release)]

    def explains(self, model, release):
        """Whether some hazard that needs no unusual input, or is certain, applies to a model."""
        return any(each.is_likely for each in self._findings(model, release))

    def _findings(self, model, release=None):
        profile = PROFILES[self.provider].at(release or self.last_release())
        target = Target(profile, [profile], graph_capture=self.needs_capture)
        loaded = interop.to_ir(model)
        exposure = Exposure(Placement(target, Facts(loaded)))
        return [each for node in loaded.graph for each in exposure.of(node)]

    def outcome(self, runner, model=None, provider=None):
        """Return None if the provider is right, a `RunError` if it stops, or what is wrong."""
        case = self.case
        feeds = [case.feed(), case.feed(seed=1)][: 1 + self.needs_capture]
        setup = Setup(
            provider or self.provider, graph_capture=self.needs_capture, lowest_limits=True
        )
        got = runner.outcomes((model or case.model).SerializeToString(), setup, feeds)[-1]
        if isinstance(got, RunError):
            return got
        truth = (case.truth or case.model).SerializeToString()
        wanted = session.run(truth, Setup(optimize=False), feeds)[-1]
        if isinstance(wanted, RunError):  # The CPU rejects the sample too.
            return None
        return next(filter(None, (difference(wanted[k], got[k])[1] for k in wanted)), None)

    def is_specific(self, outcome):
        if self.hazard.silent:
            return isinstance(outcome, str) or "the runtime ignored an error" in str(outcome)
        return isinstance(outcome, RunError) and bool(re.search(self.hazard.error, str(outcome)))


SAMPLES = [
    Sample(provider, hazard)
    for provider in (names.CPU, names.WEBGPU, names.JS)
    for hazard in PROFILES[provider].hazards
]
