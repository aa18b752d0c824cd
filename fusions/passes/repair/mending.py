"""Take the hazards out of nodes, in the ways that the target's profiles name."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from fusions.analysis.dims import Unknowable
from fusions.graph import operands
from fusions.passes.repair.ways import builder
from fusions.providers.exposure import Finding
from fusions.providers.hazard import Answer, Way
from fusions.rewrite import Choice, Match, Refusal
from fusions.rewrite.guards import check_loads
from fusions.rewrite.safety import is_ordinary, obstacles, refusal_for

Accept = Callable[[Match, ir.Node], None]
"""Raises `Refusal` for a new node that is right, but not wanted."""

_MOST_STEPS = 8


def mended(
    m: Match,
    results: Sequence[ir.Value],
    accept: Accept | None = None,
    without: Collection[Way] = (),
) -> list[ir.Value]:
    """Return the same results, built of nodes that the guards accept. Raise `Refusal` if none.

    `without` names the ways that would undo what the caller is after.
    """
    return _Mender(m, accept, without).mended(list(results), m.needed_by(results), _MOST_STEPS)


def repaired(m: Match, findings: Sequence[Finding]) -> list[ir.Value]:
    """Restate the root without these hazards."""
    m.repaired = list(findings)
    return _Mender(m).restated(m.root, findings, _MOST_STEPS)


def worth_repairing(m: Match) -> list[Finding]:
    """Return the hazards of the root that ordinary inputs can meet."""
    return [
        each
        for each in m.hazards(m.root)
        if (each.profile in m.target.required or not each.hazard.costly)
        and (
            each.answer is Answer.YES
            or (not each.hazard.rare and (not each.bounds or is_ordinary(m, each)))
        )
    ]


@dataclasses.dataclass
class _Mender:
    m: Match
    accept: Accept | None = None
    without: Collection[Way] = ()

    def mended(self, results: list[ir.Value], nodes: list[ir.Node], steps: int) -> list[ir.Value]:
        for node in nodes:
            if findings := obstacles(self.m, node):
                for old, new in zip(node.outputs, self.restated(node, findings, steps)):
                    old.replace_all_uses_with(new)
                    results = [new if each is old else each for each in results]
            else:
                check_loads(self.m, node)
                if self.accept is not None:
                    self.accept(self.m, node)
        return results

    def restated(self, node: ir.Node, findings: Sequence[Finding], steps: int) -> list[ir.Value]:
        m = self.m
        refusal = plain = refusal_for(m, min(findings, key=lambda each: len(each.hazard.ways)))
        offered = {way for each in findings for way in each.hazard.ways}.difference(self.without)
        hopeful = steps and all(each.hazard.ways for each in findings)
        earlier = set(m.needed_by(list(operands(node))))
        for build in (builder(way, node.op_type) for way in Way if hopeful and way in offered):
            try:
                built = build(m, m.site(node)) if build else None
                results = [built] if isinstance(built, ir.Value) else list(built or ())
                needed = m.needed_by(results)
                if results and results[0] is not node.outputs[0] and node not in needed:
                    self._vouch(node, results)
                    return self.mended(results, [n for n in needed if n not in earlier], steps - 1)
            except Refusal as reason:
                is_news = isinstance(reason, Choice) or (node is m.root and refusal is plain)
                refusal = reason if is_news else refusal
            except Unknowable:
                continue
        raise refusal

    def _vouch(self, node: ir.Node, results: list[ir.Value]) -> None:
        """Inference loses track of lengths on some of the ways round."""
        for old, new in zip(node.outputs, results):
            before, after = self.m.fact(old).shape, self.m.fact(new).shape
            if before is not None and (after is None or len(after) == len(before)):
                self.m.vouch(new, before)
