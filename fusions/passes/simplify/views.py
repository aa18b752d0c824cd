from collections.abc import Iterator

import onnx_ir as ir

from fusions.analysis.dims import Shape, Unknowable
from fusions.analysis.facts import Facts
from fusions.analysis.layout import Layout, inverted
from fusions.analysis.operators import NORMS, RESHAPES, UNARY, VIEWS
from fusions.analysis.views import count_transposes, layout_of, permutation, view_chain
from fusions.graph import attribute, operands, producer, sole_reader
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, var
from fusions.rewrite.reshaping import reshape, transpose

x = var()
inner = op.Transpose(x, ...)
unary, cast = any_op(*UNARY, *NORMS), any_op("Cast")


@cleanup(op.Transpose(inner, ...))
def view_merging(m: Match) -> Replacement:
    """Replaces a chain of Reshape, Squeeze, Unsqueeze, Flatten and Transpose by the fewest nodes
    that leave the elements in the same order."""
    first, second = permutation(m.node(inner), m.facts), permutation(m.root, m.facts)
    if len(first) != len(second):
        raise Unknowable
    return transpose(m, m[x], [first[axis] for axis in second])


def _may_shrink(node: ir.Node, facts: Facts) -> bool:
    return node.op_type == "Transpose" or producer(node.inputs[0], *VIEWS) is not None


@view_merging.rule(any_op(*VIEWS, where=_may_shrink))
def _chain(m: Match) -> Replacement:
    _, whole = view_chain(m.output)
    goal = m.shape(m.output)
    for chain in (whole[start:] for start in range(len(whole))):
        if (layout := layout_of(chain, m.facts)) is None:
            continue
        source = operands(chain[0])[0]
        plans = _plans(layout, m.shape(source), goal)
        before, perm = min(plans, key=lambda plan: _cost(m, source, *plan))
        shared = [i for i, node in enumerate(chain[:-1]) if sole_reader(node.outputs[0]) is None]
        freed = chain[max(shared, default=-1) + 1 :]
        cost, saving = _cost(m, source, before, perm), (count_transposes(freed), len(freed))
        if cost < saving or (cost == saving and len(freed) < len(chain)):
            m.include(*chain)
            return reshape(m, transpose(m, reshape(m, source, before), perm), goal)
    return None


@view_merging.rule(op.Transpose(unary, ...))
def _across_unary(m: Match) -> Replacement:
    """Bring two transposes together that only an elementwise operator or a norm keeps apart."""
    node = m.node(unary)
    source = operands(node)[0]
    before = view_chain(source)[1]
    if node.op_type in NORMS:
        perm, scales = permutation(m.root, m.facts), map(m.shape, operands(node)[1:])
        by_row = attribute(node, "axis", -1) == -1 and all(len(each) == 1 for each in scales)
        if not by_row or perm[-1] != len(perm) - 1 or len(node.outputs) > 1:
            return None
    alone = all(sole_reader(each.outputs[0]) for each in (node, *before))
    return m.copy(node, m.copy(m.root, source)) if alone and count_transposes(before) else None


@view_merging.rule(op.Reshape(cast, ...))
def _across_cast(m: Match) -> Replacement:
    """Bring two reshapes together that only a Cast keeps apart."""
    source, before = view_chain(operands(m.node(cast))[0], RESHAPES)
    if not before or not all(sole_reader(each.outputs[0]) for each in (m.node(cast), *before)):
        return None
    return reshape(m, m.copy(m.node(cast), source), m.shape(m.output))


def _plans(layout: Layout, source: Shape, goal: Shape) -> Iterator[tuple[Shape, list[int]]]:
    """Yield ways to realize a layout, each as the shape to transpose and the perm."""
    if layout.moves_nothing:
        yield source, list(range(len(source)))
        return
    if (perm := layout.as_transpose_to(goal)) is not None:
        yield tuple(goal[axis] for axis in inverted(perm)), perm
    if (back := layout.inverse().as_transpose_to(source)) is not None:
        yield source, inverted(back)
    yield layout.factors, list(layout.order)


def _cost(m: Match, source: ir.Value, before: Shape, perm: list[int]) -> tuple[int, int]:
    """Count the transposes, which move data, and then all nodes."""
    moves = int(perm != sorted(perm))
    after = tuple(before[axis] for axis in perm)
    return moves, moves + (before != m.shape(source)) + (after != m.shape(m.output))
