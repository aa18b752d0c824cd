import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.operators import BROADCASTS, ELEMENTWISE, RESHAPES, UNARY
from fusions.analysis.views import permutation
from fusions.graph import attribute, constant, kind, operands, producer, sole_reader, uses
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, var
from fusions.rewrite.reshaping import expand, extra_ones, reshape

_DEPTH = 4

column, row, lifted = var(), var(), any_op(*RESHAPES)
spread = any_op("Expand")
gathered = op.Gather(lifted, row, ...)


def _reads_view(node: ir.Node, facts: Facts) -> bool:
    return any(producer(_uncast(value), *RESHAPES) for value in operands(node))


def _uncast(value: ir.Value) -> ir.Value:
    cast = producer(value, "Cast")
    return operands(cast)[0] if cast and sole_reader(value) else value


@cleanup(any_op(*BROADCASTS, where=_reads_view))
def view_hoisting(m: Match) -> Replacement:
    """Removes a Reshape that broadcasting implies, and moves one to where it meets another or
    serves several readers."""
    inputs = operands(m.root)
    for index, value in enumerate(inputs):
        view = producer(_uncast(value), *RESHAPES)
        if view is None or (before := m.fact(view.inputs[0]).shape) is None:
            continue
        rank, others = len(m.shape(m.output)), inputs[:index] + inputs[index + 1 :]
        is_same = len({(1,) * (rank - len(each)) + each for each in (before, m.shape(value))}) == 1
        if is_same and max(map(len, (before, *map(m.shape, others)))) == rank:
            inputs[index] = m.cast(operands(view)[0], m.dtype(value))
            return m.copy(m.root, *inputs)
    return None


@view_hoisting.rule(op.Unsqueeze(spread, ...) | op.Reshape(spread, ...))
def _before_expanding(m: Match) -> Replacement:
    """An axis of length 1 can then join an earlier view, as in the stacking of a grid, or let an
    elementwise reader work on the small tensor."""
    source, wide, shape = operands(m.node(spread))[0], m.shape(m[spread]), m.shape(m.output)
    meets_view = kind(m.root) == "Unsqueeze" and producer(source, *RESHAPES) and sole_reader(source)
    readers = {kind(reader) for reader, _ in uses(m.output)}
    if not (sole_reader(m[spread]) and (meets_view or (readers and readers <= {*ELEMENTWISE}))):
        return None
    narrow = (1,) * (len(wide) - len(m.shape(source))) + m.shape(source)
    pairs = [pair for pair in zip(narrow, wide) if pair[1] != 1]
    if [n for _, n in pairs] != [n for n in shape if n != 1] or any(
        a not in (1, n) for a, n in pairs
    ):
        return None
    lengths = (have for have, _ in pairs)
    return expand(m, reshape(m, source, [1 if n == 1 else next(lengths) for n in shape]), shape)


@view_hoisting.rule(op.Reshape(gathered, ...))
def _gathered_rows(m: Match) -> Replacement:
    """The rows of a matrix that was given a leading axis only to be gathered from."""
    source, shape = operands(m.node(lifted))[0], m.shape(m[lifted])
    is_lifted = len(shape) == 3 and shape[0] == 1 and attribute(m.node(gathered), "axis") == 1
    if not is_lifted or m.shape(m.output) != m.shape(m.input())[1:]:
        return None
    return m.op.Gather(reshape(m, source, shape[1:]), m[row])


@view_hoisting.rule(op.Transpose(op.MatMul(column, row), ...))
def _outer_product(m: Match) -> Replacement:
    """A product over an axis of length 1 is a broadcast, which can be formed either way round."""
    left, right = m.shape(m[column]), m.shape(m[row])
    if len(left) < 2 or len(right) != 3 or left[-1] != 1:
        return None
    if permutation(m.root, m.facts) != [0, 2, 1]:
        return None
    if constant(m[column]) is None or sole_reader(m.input()) is None:
        return None
    lying = reshape(m, m[column], (*(left[:-2] or [1]), 1, left[-2]))
    return m.op.Mul(reshape(m, m[row], (right[0], right[2], 1)), lying)


@view_hoisting.rule(any_op("Reshape", where=lambda node, _: producer(node.inputs[0], *UNARY)))
def _joined_rows(m: Match) -> Replacement:
    """Rows that are joined after some work on each can be joined where that work begins."""
    before, after = m.shape(m.input()), m.shape(m.output)
    if len(after) != 2 or len(before) < 3 or before[-1] != after[-1]:
        return None
    first, value = None, m.input()
    for _ in range(_DEPTH):
        if (node := value.producer()) is None or (source := _row_source(m, node)) is None:
            break
        first, value = node, source
    if first is None or not (producer(value, *RESHAPES) and sole_reader(value)):
        return None
    return _on_rows(m, first, reshape(m, value, (after[0], m.shape(value)[-1])))


def _row_source(m: Match, node: ir.Node) -> ir.Value | None:
    """Return the operand on each of whose rows a node does the same."""
    if kind(node) not in (*UNARY, "Mul") or node.graph is not m.graph:
        return None
    source, *others = sorted(operands(node), key=lambda each: constant(each) is not None)
    is_alike = all(constant(each) and set(m.shape(each)[:-1]) <= {1} for each in others)
    return source if is_alike else None


def _on_rows(m: Match, node: ir.Node, rows: ir.Value) -> dict[ir.Value, ir.Value] | None:
    """Rebuild all that follows from a node, if each path ends in a Reshape like the root."""
    result = node.outputs[0]
    if kind(node) == "Reshape" and m.shape(result) == m.shape(m.output) and node.graph is m.graph:
        return {result: rows} if m.shape(rows) == m.shape(result) else None
    if (source := _row_source(m, node)) is None or result.is_graph_output():
        return None
    given = (rows if v is source else reshape(m, v, m.shape(v)[-1:]) for v in operands(node))
    rebuilt, found = m.copy(node, *given), dict[ir.Value, ir.Value]()
    for reader in [reader for reader, _ in uses(result)]:
        if (ends := _on_rows(m, reader, rebuilt)) is None:
            return None
        found |= ends
    return found


@view_hoisting.rule(any_op("Split"))
def _lifted_parts(m: Match) -> Replacement:
    """Parts that all gain the same axis gain it together."""
    readers = [node for value in m.root.outputs if (node := sole_reader(value))]
    if len(readers) < max(2, len(m.root.outputs)) or any(n.graph is not m.graph for n in readers):
        return None
    added = {_added_axes(m, node) for node in readers}
    if len(added) > 1 or not (axes := added.pop()):
        return None
    kept = [axis for axis in range(len(m.shape(readers[0].outputs[0]))) if axis not in axes]
    m.include(*readers)
    whole = m.op.Unsqueeze(m.input(), axes=list(axes))
    parts = m.copy_all(m.root, whole, axis=kept[attribute(m.root, "axis", 0)])
    return {node.outputs[0]: part for node, part in zip(readers, parts)}


def _added_axes(m: Match, node: ir.Node) -> tuple[int, ...]:
    reader = sole_reader(node.outputs[0])
    if kind(node) not in RESHAPES or (reader and kind(reader) in RESHAPES):  # Those two merge.
        return ()
    return tuple(extra_ones(m.shape(node.outputs[0]), m.shape(node.inputs[0])) or ())
