"""Take the hazards out of nodes, in the ways that the target's profiles name."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from fusions.passes.repair.ways import BUILDERS
from fusions.providers.exposure import Finding
from fusions.providers.hazard import Answer, Way
from fusions.rewrite import Match, Refusal
from fusions.rewrite.guards import check_loads
from fusions.rewrite.safety import is_ordinary, obstacles, refusal_for

Accept = Callable[[Match, ir.Node], None]
"""Raises `Refusal` for a new node that is right, but not wanted."""

_MOST_STEPS = 8


def mended(m: Match, results: Sequence[ir.Value], accept: Accept | None = None) -> list[ir.Value]:
    """Return the same results, built of nodes that the guards accept. Raise `Refusal` if none."""
    return _mended(m, list(results), m.needed_by(results), accept, _MOST_STEPS)


def repaired(m: Match, findings: Sequence[Finding]) -> list[ir.Value]:
    """Restate the root without these hazards."""
    m.repaired = list(findings)
    return _restated(m, m.root, findings, None, _MOST_STEPS)


def worth_repairing(m: Match) -> list[Finding]:
    """Return the hazards of the root that ordinary inputs can meet."""
    return [
        each
        for each in m.hazards(m.root)
        if each.answer is Answer.YES
        or (is_ordinary(m, each) if each.bounds else not each.hazard.rare)
    ]


def _mended(
    m: Match, results: list[ir.Value], nodes: list[ir.Node], accept: Accept | None, steps: int
) -> list[ir.Value]:
    for node in nodes:
        if findings := obstacles(m, node):
            for old, new in zip(node.outputs, _restated(m, node, findings, accept, steps)):
                old.replace_all_uses_with(new)
                results = [new if each is old else each for each in results]
        else:
            check_loads(m, node)
            if accept is not None:
                accept(m, node)
    return results


def _restated(
    m: Match, node: ir.Node, findings: Sequence[Finding], accept: Accept | None, steps: int
) -> list[ir.Value]:
    refusal = refusal_for(m, min(findings, key=lambda each: len(each.hazard.ways)))
    offered = {way for each in findings for way in each.hazard.ways} & BUILDERS.keys()
    hopeful = steps and all(each.hazard.ways for each in findings)
    for way in (way for way in Way if hopeful and way in offered):
        earlier = set(m.built)
        try:
            built = BUILDERS[way](m, m.site(node))
            results = [built] if isinstance(built, ir.Value) else list(built or ())
            if results and results[0] is not node.outputs[0]:
                fresh = [each for each in m.needed_by(results) if each not in earlier]
                return _mended(m, results, fresh, accept, steps - 1)
        except Refusal as reason:
            refusal = reason if type(reason) is not Refusal else refusal
    raise refusal
