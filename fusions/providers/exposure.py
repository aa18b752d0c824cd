"""Which hazards a node has on the profiles of a target."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis.dims import Unknowable
from fusions.analysis.fact import Site
from fusions.graph import is_check, kind
from fusions.providers.hazard import Answer, Bound, Device, Hazard, answer, exceeds
from fusions.providers.placement import Placement, pin
from fusions.providers.profile import Profile


def stopping(kind: str) -> str:
    """Return the excuse for errors of one kind, on any provider."""
    return f"{kind} that stops"


class Finding(NamedTuple):
    hazard: Hazard
    profile: Profile
    """The newest profile that has the hazard, and would run the node."""
    answer: Answer
    bounds: list[Bound]
    """If there are any, the node is safe whenever they hold."""

    @property
    def is_likely(self) -> bool:
        """Whether it takes no unusual input, and no very large one."""
        return self.answer is Answer.YES or not (self.bounds or self.hazard.rare)

    @property
    def excuses(self) -> tuple[str, str]:
        """What an original with this fault excuses: wrong values of its kind on the same provider,
        and errors of its kind on any."""
        return f"{self.hazard.kind} on {self.profile.provider}", stopping(self.hazard.kind)

    def is_among(self, excuses: Collection[str]) -> bool:
        wrong, stopping = self.excuses
        return (wrong if self.hazard.silent else stopping) in excuses or self.hazard.kind in excuses

    def __str__(self) -> str:
        return f"{self.hazard.name}: {self.hazard.effect}"


class Exposure:
    def __init__(self, placement: Placement, *, only_mended: bool = False) -> None:
        """`only_mended` keeps to the hazards that some later release no longer has."""
        self._placement, self._target, self._facts = placement, placement.target, placement.facts
        self._by_op: dict[str, dict[Hazard, list[Profile]]] = defaultdict(lambda: defaultdict(list))
        for profile in (*self._target.bystanders, *self._target.required):
            for hazard in (h for h in profile.hazards if h.releases.last or not only_mended):
                for op in hazard.ops:
                    self._by_op[op][hazard].append(profile)

    def of(self, node: ir.Node, graph: ir.Graph | None = None) -> list[Finding]:
        """Return what the target cannot accept in a node."""
        found = self.anywhere(node, graph)
        if not found:
            return found
        stopped = _stopped(found)
        counted = (each for each in found if self._counts(each, stopped))
        return [each for each in counted if not self._is_preempted(each, found)]

    def anywhere(self, node: ir.Node, graph: ir.Graph | None = None) -> list[Finding]:
        """Also return the errors with which a node stops on bystanders."""
        found = []
        hazards = self._by_op.get(kind(node))
        site = self._facts.site(node, graph) if hazards else None
        for hazard, profiles in hazards.items() if hazards and site else ():
            assert site is not None
            verdict, bounds = self._ask(hazard, site, profiles[-1])
            if verdict and (profile := self._running(node, profiles)):
                found.append(Finding(hazard, profile, verdict, bounds))
        return found

    def stops(self, profile: Profile) -> bool:
        """Return whether every run of the model ends in an error on a profile's provider."""
        return profile.provider in self._stopped_by_model

    def forget(self) -> None:
        """The model has changed, and may now stop on other providers."""
        vars(self).pop("_stopped_by_model", None)

    def add(self, nodes: Iterable[ir.Node]) -> None:
        """These nodes have joined the model."""
        if "_stopped_by_model" in vars(self):
            self._stopped_by_model |= self._stopped_by(nodes)

    def _counts(self, finding: Finding, stopped: set[str]) -> bool:
        if finding.profile in self._target.required:
            return True
        hazard, provider = finding.hazard, finding.profile.provider
        if self.stops(finding.profile):
            return False
        return provider not in stopped if hazard.silent else self._is_portable and not hazard.costly

    def _is_preempted(self, finding: Finding, found: list[Finding]) -> bool:
        """A fault on bystanders does not count if the same node is sure to stop them all anyway."""
        release = finding.profile.release
        if release is None or finding.profile in self._target.required:
            return False
        return any(
            each.answer is Answer.YES
            and each.hazard.costly
            and not (each.hazard.silent or each.hazard.releases.first)
            and each.profile.provider == finding.profile.provider
            and each.hazard.releases.covers(release)
            for each in found
        )

    @property
    def _is_portable(self) -> bool:
        """Whether errors on bystanders are avoided, unless that is costly."""
        return self._target.is_browser or self._target.provider is None

    @functools.cached_property
    def _stopped_by_model(self) -> set[str]:
        return self._stopped_by(self._facts.model.graph)

    def _stopped_by(self, nodes: Iterable[ir.Node]) -> set[str]:
        """An error does not count if it is yet to be repaired."""
        certain = (n for n in nodes if n.inputs and n.graph is self._facts.model.graph)
        return _stopped(
            [
                each
                for node in certain
                for each in self.anywhere(node)
                if each.profile not in self._target.required
                and (each.hazard.costly or is_check(node) or not self._is_portable)
            ]
        )

    def _ask(self, hazard: Hazard, site: Site, profile: Profile) -> tuple[Answer, list[Bound]]:
        target = self._target
        on = Device(self._facts, target.limits_of(profile), target.adapter, target.graph_capture)
        try:
            verdict = hazard.applies(site, on)
        except Unknowable:
            return Answer.MAYBE, []
        if not isinstance(verdict, list):
            return answer(verdict), []
        answers = {bound: exceeds(site, bound.size, bound.most) for bound in verdict}
        return max(answers.values(), default=Answer.NO), [b for b in answers if answers[b]]

    def _running(self, node: ir.Node, profiles: list[Profile]) -> Profile | None:
        owner, support = pin(node), self._placement.support
        for profile in reversed(profiles):
            wanted = not profile.has_own_memory or owner in (
                None,
                profile.provider,
                self._target.provider,
            )
            if wanted and support.miss(profile, node) is None and self._loads(profile, node):
                return profile
        return None

    def _loads(self, profile: Profile, node: ir.Node) -> bool:
        is_bystander = profile not in self._target.required
        return not (is_bystander and self._placement.support.unreadable(profile, node))


def _stopped(findings: list[Finding]) -> set[str]:
    """Return the providers on which, in every release, some node is sure to stop the run."""
    return {
        each.profile.provider
        for each in findings
        if each.answer is Answer.YES and not each.hazard.silent and not any(each.hazard.releases)
    }
