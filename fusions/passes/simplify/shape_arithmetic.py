from fusions.analysis import dims
from fusions.analysis.items import ITEM_RULES
from fusions.graph import constant, operands, uses
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, reshaping, var
from fusions.rewrite.lengths import size, sizes

x, target = var(), var()


@cleanup(any_op(*ITEM_RULES))
def shape_simplification(m: Match) -> Replacement:
    """Exporters work out the target of every Reshape in every run; this pass writes it as a
    constant where one suits all input sizes, and otherwise computes each size once."""
    items = m.fact(m.output).items
    if items is None or dims.static(items) is not None:
        return None
    readers = (reader for reader, _ in uses(m.output) if reader.outputs)
    if not m.output.is_graph_output() and all(m.fact(r.outputs[0]).items for r in readers):
        return None  # Only the end of a chain is rebuilt.
    dtype = m.dtype(m.output)
    return sizes(m, items, dtype) if m.shape(m.output) else size(m, items[0], dtype)


@shape_simplification.rule(any_op("Range"))
def _scalar_bounds(m: Match) -> Replacement:
    """The runtime takes a vector of one for a scalar, unless it can tell when it loads."""
    if all(m.fact(value).shape != (1,) for value in m.root.inputs):
        return None
    return m.op.Range(*(reshaping.reshape(m, value, ()) for value in operands(m.root)))


@shape_simplification.rule(op.Reshape(x, target, ...))
def _constant_target(m: Match) -> Replacement:
    if constant(m[target]) is not None:
        return None
    numbers = reshaping.constant_target(m, m.shape(m[x]), m.shape(m.output))
    return None if numbers is None else m.op.Reshape(m[x], numbers)
