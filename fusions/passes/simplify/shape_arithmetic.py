from fusions.analysis import dims
from fusions.analysis.items import ITEM_RULES
from fusions.graph import Type, constant, uses
from fusions.rewrite import Kind, Match, Replacement, any_op, op, reshaping, rule, var

x, target = var(), var()


@rule(any_op(*ITEM_RULES), kind=Kind.CLEANUP)
def shape_simplification(m: Match) -> Replacement:
    """Give Reshape a constant target where one is right for every size, and compute the shape
    arithmetic that remains once, from the model's inputs."""
    items = m.fact(m.output).items
    if items is None or dims.static(items) is not None:
        return None
    readers = (reader for reader, _ in uses(m.output) if reader.outputs)
    if not m.output.is_graph_output() and all(m.fact(r.outputs[0]).items for r in readers):
        return None  # Only the end of a chain is rebuilt.
    computed = reshaping.sizes(m, items) if m.shape(m.output) else reshaping.size(m, items[0])
    m.require(m.dtype(m.output) != Type.BOOL, "it is a truth value")
    return m.cast(computed, m.dtype(m.output))


@shape_simplification.rule(op.Reshape(x, target, ...))
def _constant_target(m: Match) -> Replacement:
    if constant(m[target]) is not None:
        return None
    numbers = reshaping.constant_target(m, m.shape(m[x]), m.shape(m.output))
    return None if numbers is None else m.op.Reshape(m[x], numbers)
