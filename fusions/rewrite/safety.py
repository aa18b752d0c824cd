"""The guard that lets a new node in only where every kernel that may run it is right."""

from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import ordinary
from fusions.providers.exposure import Finding
from fusions.providers.hazard import Answer, Way
from fusions.rewrite.match import Match
from fusions.rewrite.refusal import Refusal


class Risks(NamedTuple):
    unproven: list[ir.Node]
    """The new nodes whose bounds the result must check."""
    excused: set[str]
    """The kinds of hazard that the matched nodes had."""


def check(m: Match) -> Risks:
    """A hazard refuses a node unless the original had it there too, or a check can rule it out."""
    if not m.built:
        return Risks([], set())
    excused, unproven = m.excused(), []
    for node in m.built:
        if findings := _new(m, node, excused):
            for finding in (each for each in findings if not is_checkable(m, each)):
                raise refusal_for(m, finding)
            unproven.append(node)
    return Risks(unproven, excused)


def obstacles(m: Match, node: ir.Node) -> list[Finding]:
    """Return the hazards for which the guard would refuse a new node."""
    if not m.hazards(node):
        return []
    return [each for each in _new(m, node, m.excused()) if not is_checkable(m, each)]


def _new(m: Match, node: ir.Node, excused: set[str]) -> list[Finding]:
    found = [f for f in m.hazards(node) if not (f.hazard.on_load or f.is_among(excused))]
    found = [each for each in found if not _is_stopped_later(m, each)]
    return [each for each in found if not (m.repaired and _is_lesser_evil(each))]


def _is_stopped_later(m: Match, finding: Finding) -> bool:
    """`checks.keep_jsep_stopped` sees to these."""
    is_optional = m.target.is_browser and finding.profile not in m.target.required
    return is_optional and Way.STOPPED in finding.hazard.ways and m.opset >= 10


def _is_lesser_evil(finding: Finding) -> bool:
    """A repair may trade a fault for an error on unusual inputs, if avoiding that is costly."""
    hazard = finding.hazard
    return hazard.rare and hazard.costly and not hazard.silent and finding.answer is Answer.MAYBE


def is_checkable(m: Match, finding: Finding) -> bool:
    """A check must not stop ordinary inputs, unless it does so only where nothing has to run."""
    if not (finding.bounds and m.can_check):
        return False
    if m.target.is_device:
        return not is_ordinary(m, finding)
    return finding.answer is Answer.MAYBE and m.opset >= 10  # Such a check needs a Slice.


def is_ordinary(m: Match, finding: Finding) -> bool:
    """Return whether inputs of a usual size already break one of the finding's bounds."""
    sure = finding.answer is Answer.YES
    return sure or any(ordinary.reaches(m.facts, b.size) > b.most for b in finding.bounds)


def refusal_for(m: Match, finding: Finding) -> Refusal:
    if finding.profile in m.target.required:
        return Refusal(str(finding))
    return Refusal(f"{finding} That is on {finding.profile}; --runtime can rule it out.")
