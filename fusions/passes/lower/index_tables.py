import math

import numpy as np
import onnx_ir as ir

from fusions.analysis.evaluate import CannotEvaluate, evaluate
from fusions.analysis.operators import ELEMENTWISE
from fusions.graph import FLOATS, Array, Type, array, attribute, constant, kind, operands
from fusions.rewrite import Match, Replacement, any_op, lowering, op, var
from fusions.rewrite.reshaping import reshape

_FEWEST_NODES, _MOST_NODES = 5, 48

table, index = var(), var()


@lowering(op.Gather(table, index, ...), gain="no position buckets to compute on the CPU")
def index_tabulation(m: Match) -> Replacement:
    """T5 and its relatives compute their position buckets on the CPU in every run; this pass
    computes them once, into a table."""
    source = m[index].producer()
    if source is None or constant(m[table]) is None or not m.placement.falls_back(source):
        return None
    argument, formula = _formula(m, m[index])
    if len(formula) < _FEWEST_NODES or attribute(m.root, "axis", 0):
        return None
    content = m.need(array(m[table], limit=1 << 12), "the table is large")
    if (found := _tabulated(m, m[index], argument, formula)) is None:
        return None
    indices, places = found
    inside = all(-len(content) <= each < len(content) for each in indices)
    m.require(inside, "an index may be beyond the table")
    return reshape(m, m.op.Gather(content[indices], places), m.shape(m.output))


@index_tabulation.rule(any_op("Clip"))
def _clipped_buckets(m: Match) -> Replacement:
    """Buckets that were computed in floats, and that select from more than a table."""
    if m.dtype(m.output) != Type.INT64 or not m.ranges().within(m.output, -(2**31), 2**31 - 1):
        return None
    argument, formula = _formula(m, m.output)
    if len(formula) < _FEWEST_NODES or not any(m.dtype(n.outputs[0]) in FLOATS for n in formula):
        return None
    if (found := _tabulated(m, m.output, argument, formula)) is None:
        return None
    buckets = m.op.Gather(found[0].astype(np.int32), found[1])
    return m.cast(reshape(m, buckets, m.shape(m.output)), Type.INT64)


def _tabulated(
    m: Match, result: ir.Value, argument: ir.Value, formula: list[ir.Node]
) -> tuple[Array, ir.Value] | None:
    """Return a table of a formula's results, and the place in it for each of its arguments."""
    low, high = m.ranges()(argument) or (-math.inf, math.inf)

    def is_level(start: float, end: float) -> bool:
        bounds = m.ranges({argument: (start, end)})(result) if start <= end else (0, 0)
        return bounds is not None and bounds[0] == bounds[1]

    reaches = (2**k for k in range(4, 12) if is_level(2**k, high) and is_level(low, -(2**k)))
    # Twice as far, so that no difference in rounding from our own bounds can matter.
    reach = 2 * m.need(next(reaches, None), "the index does not level off")
    first, last = (int(min(max(end, -reach), reach)) for end in (low, high))
    arguments = np.arange(first, last + 1, dtype=np.int64)
    try:
        results = evaluate(formula, m.facts.model, {argument: arguments})[0].ravel()
    except CannotEvaluate:
        return None
    m.include(*formula)
    return results, m.op.Sub(m.op.Clip(argument, min=first, max=last), first)


def _formula(m: Match, result: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Return the earliest int64 value of which `result` is an elementwise function, and how."""
    nodes: list[ir.Node] = []
    best: tuple[ir.Value, list[ir.Node]] = result, []
    frontier = {result}
    while frontier and len(nodes) < _MOST_NODES:
        producers = [value.producer() for value in frontier]
        known = [node for node in producers if node is not None and node.graph is m.graph]
        latest = max(known, key=m.position, default=None)
        if latest is None or kind(latest) not in (*ELEMENTWISE, "Clip", "Unsqueeze"):
            break
        nodes.insert(0, latest)
        frontier.remove(latest.outputs[0])
        given = operands(latest)[: 1 if kind(latest) == "Unsqueeze" else None]
        frontier.update(value for value in given if array(value, limit=1) is None)
        if len(frontier) == 1:
            (only,) = frontier
            if m.fact(only).dtype == Type.INT64 and _has_same_elements(m, only, result):
                best = only, nodes.copy()
    return best


def _has_same_elements(m: Match, argument: ir.Value, result: ir.Value) -> bool:
    """Only axes of length 1 may have been put in front."""
    shape, full = m.shape(argument), m.shape(result)
    return full == (1,) * (len(full) - len(shape)) + shape
