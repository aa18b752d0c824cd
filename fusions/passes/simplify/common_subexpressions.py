from collections.abc import Iterator

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.schemas import signature_of
from fusions.graph import is_check
from fusions.providers.placement import pin
from fusions.rewrite import Match, Replacement, any_op, cleanup, twins


def _twins(node: ir.Node, facts: Facts) -> Iterator[ir.Node]:
    if twins.is_repeatable(node.domain, node.op_type):
        present = [value.name != "" for value in node.outputs]
        for other in twins.alike(node.op_type, node.inputs, node.attributes.data, present, node):
            usable = other.graph is node.graph and pin(other) == pin(node) and not is_check(other)
            if usable and signature_of(node, facts.model) is not None:
                yield other


@cleanup(any_op(where=lambda node, facts: any(_twins(node, facts))))
def common_subexpression_elimination(m: Match) -> Replacement:
    """Where several nodes do the same thing to the same inputs, keeps one."""
    first, *later = sorted({m.root, *_twins(m.root, m.facts)}, key=m.position)
    m.include(first, *later)
    return {old: new for node in later for old, new in zip(node.outputs, first.outputs)}
