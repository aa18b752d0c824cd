from collections.abc import Iterator

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.operators import ELEMENTWISE, GELUS, NORMS, REDUCTIONS, SKIP_NORMS
from fusions.analysis.shapes import slice_bounds
from fusions.analysis.sizes import LONGEST
from fusions.graph import FLOATS, attribute, is_used, kind, operands, uses
from fusions.passes.projections import PROJECTIONS
from fusions.rewrite import Match, Replacement, any_op, rule

_TOKENS = 1
_MOST_NODES = 64
_BY_ROW = (*ELEMENTWISE, *GELUS, *NORMS, *SKIP_NORMS, *REDUCTIONS, *PROJECTIONS)


def _reads_rows(node: ir.Node, facts: Facts) -> bool:
    fact, source = facts[node.inputs[0]], operands(node)[0].producer()
    is_rows = fact.dtype in FLOATS and len(fact.shape or ()) == 3
    return is_rows and source is not None and kind(source) in _BY_ROW


@rule(any_op("Slice", "Gather", where=_reads_rows), fuses=False)
def slice_hoisting(m: Match) -> Replacement:
    """Where only one token of a result is kept, as for a classifier or with `--last-token`, picks
    that token before the products that come after the last attention."""
    if (index := _token_kept(m)) is None:
        return None
    tokens, picked = m.shape(m.input())[_TOKENS], dict[ir.Value, ir.Value]()
    nodes = _after_a_product(list(_only_for_the_root(m))[::-1])
    if not nodes or tokens == 1:
        return None
    m.include(*nodes)

    def pick(value: ir.Value | None) -> ir.Value | None:
        if value is None or value in picked:
            return value and picked[value]
        shape = m.shape(value)
        if len(shape) < 2 or shape[-2] == 1:
            return value
        bounds = {"starts": [index], "ends": [index + 1 or LONGEST], "axes": [len(shape) - 2]}
        return m.op.Slice(value, **bounds)

    for node in nodes:
        given = node.inputs[:1] if kind(node) in PROJECTIONS else node.inputs
        picked.update(zip(node.outputs, m.copy_all(node, *map(pick, given))))
    kept = picked[m.input()]
    return kept if kind(m.root) == "Slice" else m.op.Squeeze(kept, axes=[_TOKENS])


def _token_kept(m: Match) -> int | None:
    site = m.site()
    if kind(m.root) == "Gather":
        is_one = site.axis(0, 3) == _TOKENS and m.fact(m.input(1)).shape == ()
        (index,) = (m.fact(m.input(1)).items if is_one else None) or (None,)
        return index if isinstance(index, int) else None
    if list(slice_bounds(site)) != [_TOKENS] or set(site.numbers("steps") or [1]) != {1}:
        return None
    (start,), (end,) = (site.numbers(name) or (None,) for name in ("starts", "ends"))
    is_one = start is not None and end is not None and min(end, LONGEST) == (start + 1 or LONGEST)
    return start if is_one else None


def _only_for_the_root(m: Match) -> Iterator[ir.Node]:
    """Yield, last first, the nodes that work token by token and whose results nothing else uses."""
    inside, pending = {m.root}, {m.input().producer()}
    while len(inside) < _MOST_NODES and (here := [n for n in pending if n and n.graph is m.graph]):
        pending.remove(node := max(here, key=m.position))
        if _may_join(m, node, inside):
            inside.add(node)
            pending.update(value.producer() for value in operands(node))
            yield node


def _may_join(m: Match, node: ir.Node, inside: set[ir.Node]) -> bool:
    name, shape = kind(node), m.fact(node.outputs[0]).shape
    if name not in _BY_ROW or not shape or shape[:-1] != m.shape(m.input())[:-1]:
        return False
    for value in filter(is_used, node.outputs):
        if value.is_graph_output() or not all(reader in inside for reader, _ in uses(value)):
            return False
    rows = (m.shape(value)[-2:-1] for value in operands(node))
    if name not in PROJECTIONS and not all(each in ((), (1,), shape[-2:-1]) for each in rows):
        return False
    if name in REDUCTIONS:
        return m.site(node).numbers("axes") in ((-1,), (2,)) and len(m.shape(node.inputs[0])) == 3
    if name == "MatMul":
        return len(m.shape(node.inputs[1])) == 2
    return name not in NORMS or attribute(node, "axis", -1) in (-1, 2)


def _after_a_product(nodes: list[ir.Node]) -> list[ir.Node]:
    """Before the first product there is little to save."""
    kept: dict[ir.Node | None, None] = {}
    for node in nodes:
        if kind(node) in PROJECTIONS or any(each.producer() in kept for each in operands(node)):
            kept[node] = None
    return list(filter(None, kept))
