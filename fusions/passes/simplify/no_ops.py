from itertools import permutations

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.operators import BROADCASTS, COMMUTATIVE, ELEMENTWISE, RESHAPES
from fusions.analysis.shapes import slice_bounds
from fusions.graph import Type, array, attribute, kind, operands, producer, sole_reader, uses
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, var
from fusions.rewrite.reshaping import expand, reshape, with_rank

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
"""The second operand that changes nothing."""
_LARGEST_READ = 1 << 14

x, first, second, spread = var(), var(), var(), any_op("Expand")


def _keeps_shape(node: ir.Node, facts: Facts) -> bool:
    shape = facts[node.inputs[0]].shape
    return shape is not None and shape == facts[node.outputs[0]].shape


def _has_constant(node: ir.Node, facts: Facts) -> bool:
    return any(value.is_initializer() for value in operands(node))


def _reads_broadcast(node: ir.Node, facts: Facts) -> bool:
    return any(producer(value, "Expand", "ConstantOfShape") for value in node.inputs)


@cleanup(any_op(*RESHAPES, "Expand", "Tile", where=_keeps_shape))
def no_op_elimination(m: Match) -> Replacement:
    """Removes operators that return their input, such as a product with 1, and any Expand whose
    reader broadcasts anyway."""
    return m.input() if m.shape(m.input()) == m.shape(m.output) else None


@no_op_elimination.rule(any_op("Slice"))
def _slice(m: Match) -> Replacement:
    shape = m.shape(m.input())
    whole = all(span == (0, shape[axis], 1) for axis, span in slice_bounds(m.site()).items())
    return m.input() if whole else None


@no_op_elimination.rule(any_op("Pad"))
def _pad(m: Match) -> Replacement:
    pads = m.site().numbers("pads")
    return m.input() if pads and not any(pads) else None


@no_op_elimination.rule(any_op("Concat", "Sum", "Mean", "Min", "Max"))
def _of_one(m: Match) -> Replacement:
    return m.input() if len(m.root.inputs) == 1 else None


@no_op_elimination.rule(any_op("ReduceSum", "ReduceMean", "ReduceMin", "ReduceMax", "ReduceProd"))
def _of_a_scalar(m: Match) -> Replacement:
    return m.input() if m.fact(m.input()).shape == () else None


@no_op_elimination.rule(any_op("Concat"))
def _empty_parts(m: Match) -> Replacement:
    shapes = [(value, m.fact(value).shape) for value in operands(m.root)]
    if not any(shape and 0 in shape for _, shape in shapes):
        return None
    axis = m.site().axis(None, len(m.shape(m.output)))
    kept = [value for value, _ in shapes if m.shape(value)[axis] != 0]
    return m.op.Concat(*kept, axis=axis) if 0 < len(kept) < len(shapes) else None


@no_op_elimination.rule(any_op("Split"))
def _into_one(m: Match) -> Replacement:
    return m.input() if len(m.root.outputs) == 1 else None


@no_op_elimination.rule(op.Not(op.Not(x)))
def _double_negation(m: Match) -> Replacement:
    return m[x]


@no_op_elimination.rule(any_op(*_NEUTRAL, where=_has_constant))
def _neutral_operand(m: Match) -> Replacement:
    pair = operands(m.root)
    for other, given in permutations(pair) if m.root.op_type in COMMUTATIVE else [tuple(pair)]:
        content = array(given, limit=_LARGEST_READ)
        if content is None or not (content == _NEUTRAL[m.root.op_type]).all():
            continue
        if not content.ndim or m.shape(other) == m.shape(m.output):
            return other
    return None


@no_op_elimination.rule(any_op("Where"))
def _decided_choice(m: Match) -> Replacement:
    given, *choices = operands(m.root)
    condition = array(given, limit=_LARGEST_READ)
    if condition is None or condition.any() != condition.all():
        return None
    chosen = choices[not condition.all()]
    return chosen if m.shape(chosen) == m.shape(m.output) else None


@no_op_elimination.rule(op.Where(x, first, op.Where(op.Not(x), second, var())))
@no_op_elimination.rule(op.Where(x, first, op.Where(x, var(), second)))
def _repeated_choice(m: Match) -> Replacement:
    result = m.op.Where(m[x], m[first], m[second])
    return result if m.shape(result) == m.shape(m.output) else None


@no_op_elimination.rule(any_op(*BROADCASTS, "MatMul", where=_reads_broadcast))
def _implied_broadcast(m: Match) -> Replacement:
    inputs = operands(m.root)
    for index, value in enumerate(inputs):
        if (node := producer(value, "Expand", "ConstantOfShape")) is None:
            continue
        narrow = [*inputs[:index], _before_broadcast(m, node), *inputs[index + 1 :]]
        if m.root.op_type == "MatMul":
            if (shape := m.shape(narrow[index]))[-2:] != m.shape(value)[-2:]:
                continue
            if set(shape[:-2]) == {1} and len(m.shape(inputs[1 - index])) >= len(shape):
                narrow[index] = reshape(m, narrow[index], shape[-2:])  # No kernel broadcasts then.
        if m.shape(result := m.copy(m.root, *narrow)) == m.shape(m.output):
            m.include(node)
            return result
    return None


@no_op_elimination.rule(any_op(*ELEMENTWISE, where=_reads_broadcast))
def _later_broadcast(m: Match) -> Replacement:
    """Compute on the small tensor, and broadcast the result."""
    spread = {v: node for v in operands(m.root) if (node := producer(v, "Expand"))}
    nodes = list(spread.values())
    if len({node.inputs[1] for node in nodes}) != 1:
        return None
    if not all(kind(reader) in ELEMENTWISE for value in spread for reader, _ in uses(value)):
        return None
    if m.output.is_graph_output() or any(value.is_graph_output() for value in spread):
        return None
    small = (node.inputs[0] if (node := spread.get(v)) else v for v in operands(m.root))
    result = m.copy(m.root, *small)
    return m.copy(nodes[0], result) if m.shape(result) != m.shape(m.output) else None


@no_op_elimination.rule(op.Concat(spread, spread, ...))
def _doubled_before_broadcast(m: Match) -> Replacement:
    shape, source = m.shape(m[spread]), operands(m.node(spread))[0]
    if any(reader is not m.root for reader, _ in uses(m[spread])) or len(m.root.inputs) > 2:
        return None
    small, axis = with_rank(m, source, len(shape)), m.site().axis(None, len(shape))
    is_plain = all(have in (1, want) for have, want in zip(m.shape(small), shape))
    if not is_plain or m.shape(small)[axis] != shape[axis]:
        return None
    return expand(m, m.copy(m.root, small, small), m.shape(m.output))


@no_op_elimination.rule(op.Expand(op.Reshape(spread, ...), ...))
def _two_broadcasts(m: Match) -> Replacement:
    """One Expand does the work of two that a reshape of other axes keeps apart."""
    inner, between, shape = m.shape(m[spread]), m.shape(m.input()), m.shape(m.output)
    same = next((at for at, pair in enumerate(zip(inner, between)) if len(set(pair)) > 1), 0)
    if len(shape) != len(between) or shape[same:] != between[same:]:
        return None
    if not (sole_reader(m[spread]) and sole_reader(m.input())):
        return None
    if not all(have in (1, want) for have, want in zip(between, shape)):
        return None
    source, wide = operands(m.node(spread))[0], (*shape[:same], *inner[same:])
    is_plain = all(have in (1, want) for have, want in zip(m.shape(source)[::-1], wide[::-1]))
    return reshape(m, expand(m, source, wide), shape) if is_plain else None


def _before_broadcast(m: Match, node: ir.Node) -> ir.Value:
    if node.op_type == "Expand":
        return operands(node)[0]
    fill = attribute(node, "value")
    return m.constant(0.0, Type.FLOAT) if fill is None else m.constant(fill.numpy().reshape(()))
