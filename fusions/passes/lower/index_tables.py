import math

import numpy as np
import onnx_ir as ir

from fusions.analysis.evaluate import CannotEvaluate, evaluate
from fusions.analysis.operators import ELEMENTWISE
from fusions.graph import Type, array, attribute, constant, kind, operands
from fusions.rewrite import Match, Replacement, lowering, op, var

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
    low, high = m.ranges()(argument) or (-math.inf, math.inf)

    def is_level(start: float, end: float) -> bool:
        bounds = m.ranges({argument: (start, end)})(m[index]) if start <= end else (0, 0)
        return bounds is not None and bounds[0] == bounds[1]

    reaches = (2**k for k in range(4, 12) if is_level(2**k, high) and is_level(low, -(2**k)))
    # Twice as far, so that no difference in rounding from our own bounds can matter.
    reach = 2 * m.need(next(reaches, None), "the index does not level off")
    first, last = (int(min(max(end, -reach), reach)) for end in (low, high))
    arguments = np.arange(first, last + 1, dtype=np.int64)
    try:
        indices = evaluate(formula, m.facts.model, {argument: arguments})[0].ravel()
    except CannotEvaluate:
        return None
    inside = all(-len(content) <= each < len(content) for each in indices)
    m.require(inside, "an index may be beyond the table")
    m.include(*formula)
    return m.op.Gather(content[indices], m.op.Sub(m.op.Clip(argument, min=first, max=last), first))


def _formula(m: Match, result: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Return the earliest int64 value of which `result` is an elementwise function, and how."""
    nodes: list[ir.Node] = []
    best: tuple[ir.Value, list[ir.Node]] = result, []
    frontier = {result}
    while frontier and len(nodes) < _MOST_NODES:
        producers = [value.producer() for value in frontier]
        known = [node for node in producers if node is not None and node.graph is m.graph]
        latest = max(known, key=m.position, default=None)
        if latest is None or kind(latest) not in ELEMENTWISE:
            break
        nodes.insert(0, latest)
        frontier.remove(latest.outputs[0])
        frontier.update(value for value in operands(latest) if array(value, limit=1) is None)
        if len(frontier) == 1:
            (only,) = frontier
            if m.fact(only).dtype == Type.INT64 and m.shape(only) == m.shape(result):
                best = only, nodes.copy()
    return best
