import onnx_ir as ir

from fusions.analysis.operators import RESHAPES, SELECTIONS
from fusions.analysis.views import view_chain
from fusions.graph import Type, attribute, constant, kind, operands, producer
from fusions.rewrite import Match, Pattern, Replacement, any_op, lowering


def _cast_to(dtype: Type) -> Pattern:
    return any_op("Cast", where=lambda node, _: attribute(node, "to") == dtype)


@lowering(_cast_to(Type.DOUBLE))
def cast_hoisting(m: Match) -> Replacement:
    """Moves a Cast towards the model's inputs where that saves a copy: float64 tables then start on
    the CPU, and the product of two masks is formed on the device."""
    is_moved = m.placement.is_on_device(m.input()) and _is_of_inputs(m.input())
    return _widened(m, m.input()) if is_moved else None


@cast_hoisting.rule(_cast_to(Type.BOOL))
def _of_masks(m: Match) -> Replacement:
    product = m.take(m.input(), "Mul")
    if product is None or not (m.placement.falls_back(product) and m.can_check):
        return None
    masks = [view_chain(each, RESHAPES)[0] for each in operands(product)]
    if (
        masks[0] is not masks[1]
        or not masks[0].is_graph_input()
        or m.dtype(m.input()) != Type.INT64
    ):
        return None
    m.check_moderate(masks[0])  # Otherwise the product might wrap round to 0.
    return m.op.And(*(m.cast(each, Type.BOOL) for each in operands(product)))


def _data(node: ir.Node) -> list[ir.Value]:
    return operands(node) if kind(node) == "Concat" else operands(node)[:1]


def _is_of_inputs(value: ir.Value, depth: int = 4) -> bool:
    """Return whether a value only rearranges the model's inputs."""
    node = producer(value, *SELECTIONS, "Concat")
    if node is None or not depth:
        return value.is_graph_input()
    arguments = operands(node)[len(_data(node)) :]
    sources = (_is_of_inputs(each, depth - 1) for each in _data(node))
    return all(map(constant, arguments)) and all(sources)


def _widened(m: Match, value: ir.Value) -> ir.Value:
    if (node := value.producer()) is None:
        return m.cast(value, Type.DOUBLE)
    return m.copy_all(node, *(_widened(m, each) for each in _data(node)))[value.index() or 0]
