from fusions.passes.repair.mending import repaired, worth_repairing
from fusions.passes.repair.ways import builder
from fusions.providers.hazard import Way
from fusions.rewrite import Editor, Match, Replacement, planner


@planner(moves=True, gain="right values on the target")
def repair(editor: Editor) -> None:
    """Rewrites each node that a kernel of the target gets wrong or rejects, into a form that
    computes the same and that the kernel gets right."""
    for node in reversed(list(editor.nodes())):  # A repair may take in the nodes before its own.
        if editor.has(node) and editor.hazards(node):
            editor.apply(node, restate)


def restate(m: Match) -> Replacement:
    findings = [
        each
        for each in worth_repairing(m)
        if any(
            builder(way, m.root.op_type)
            for way in each.hazard.ways
            if way is not Way.CPU_ONLY or not m.target.is_device
        )
    ]
    return dict(zip(m.root.outputs, repaired(m, findings))) if findings else None
