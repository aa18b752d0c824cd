import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.facts import Facts
from fusions.analysis.items import ITEM_RULES
from fusions.graph import constant, operands, uses
from fusions.rewrite import Match, Replacement, any_op, cleanup, reshaping
from fusions.rewrite.lengths import size, sizes


def _ends_arithmetic(node: ir.Node, facts: Facts) -> bool:
    """Only the end of a chain is rebuilt."""
    value = node.outputs[0]
    if (items := facts[value].items) is None or dims.static(items) is not None:
        return False
    readers = (reader for reader, _ in uses(value) if reader.outputs)
    is_end = value.is_graph_output() or not all(facts[r.outputs[0]].items for r in readers)
    return is_end and not _is_protected(node)


def _is_protected(node: ir.Node | None, depth: int = 4) -> bool:
    """Lengths pass through a Compress to get memory of their own, and must keep doing so."""
    if node is None or node.op_type == "Shape" or not depth:
        return False
    sources = (value.producer() for value in operands(node))
    return node.op_type == "Compress" or any(_is_protected(each, depth - 1) for each in sources)


def _has_computed_target(node: ir.Node, facts: Facts) -> bool:
    return len(node.inputs) == 2 and constant(node.inputs[1]) is None


@cleanup(any_op(*ITEM_RULES, where=_ends_arithmetic))
def shape_simplification(m: Match) -> Replacement:
    """Exporters work out the target of every Reshape in every run; this pass writes it as a
    constant where one suits all input sizes, and otherwise computes each size once."""
    items = m.fact(m.output).items or ()
    dtype = m.dtype(m.output)
    return sizes(m, items, dtype) if m.shape(m.output) else size(m, items[0], dtype)


@shape_simplification.rule(any_op("Range"))
def _scalar_bounds(m: Match) -> Replacement:
    """The runtime takes a vector of one for a scalar, unless it can tell when it loads."""
    if all(m.fact(value).shape != (1,) for value in m.root.inputs):
        return None
    bounds = (reshaping.reshape(m, value, ()) for value in operands(m.root))
    return m.vouch(m.op.Range(*bounds), m.shape(m.output))


@shape_simplification.rule(any_op("Reshape", where=_has_computed_target))
def _constant_target(m: Match) -> Replacement:
    numbers = reshaping.constant_target(m, m.shape(m.input()), m.shape(m.output))
    return None if numbers is None else m.op.Reshape(m.input(), numbers)
