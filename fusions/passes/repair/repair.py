from fusions.passes.repair.mending import repaired, worth_repairing
from fusions.passes.repair.ways import BUILDERS
from fusions.rewrite import Editor, Match, Replacement, planner


@planner(moves=True, gain="right values on the target")
def repair(editor: Editor) -> None:
    """Restate each node that a kernel of the target gets wrong or rejects, in a form that computes
    the same and that the kernel gets right."""
    for node in editor.nodes():
        if any(not BUILDERS.keys().isdisjoint(each.hazard.ways) for each in editor.hazards(node)):
            editor.apply(node, restate)


def restate(m: Match) -> Replacement:
    findings = [each for each in worth_repairing(m) if each.hazard.ways]
    return dict(zip(m.root.outputs, repaired(m, findings))) if findings else None
