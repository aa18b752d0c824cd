import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.operators import NORMS, RESHAPES
from fusions.graph import MICROSOFT, attribute, constant, kind, operands, producer
from fusions.passes.operands import is_row
from fusions.passes.projections import PROJECTIONS, Projection
from fusions.rewrite import Match, Replacement, any_op, lowering
from fusions.rewrite.reshaping import reshape

_ACTIVATIONS = ("Relu", "Gelu", *(f"{MICROSOFT}.{x}" for x in ("Gelu", "FastGelu", "QuickGelu")))


def _flat_source(value: ir.Value, facts: Facts) -> ir.Value | None:
    """Return the tensor of rank 3 whose rows a value of a higher rank only groups otherwise."""
    node, shape = producer(value, *RESHAPES), facts[value].shape or ()
    if node is None or len(shape) < 4:
        return None
    before = facts[node.inputs[0]].shape or ()
    return node.inputs[0] if len(before) == 3 and before[-1] == shape[-1] else None


def _reads_regrouped(node: ir.Node, facts: Facts) -> bool:
    return any(_flat_source(value, facts) for value in operands(node))


@lowering(any_op(*PROJECTIONS, *NORMS, *_ACTIVATIONS, "Add", where=_reads_regrouped))
def row_flattening(m: Match) -> Replacement:
    """Where a model gives its rows a fourth axis between two attentions, keeps them at rank 3,
    which the skip norms need."""
    name, inputs, shape = kind(m.root), operands(m.root), m.shape(m.output)
    if name in PROJECTIONS and Projection.of(m.root) is None:
        return None
    if name in NORMS and (attribute(m.root, "axis", -1) != -1 or len(m.root.outputs) > 1):
        return None
    rows = [v for v in inputs if not constant(v)] if name == "Add" else inputs[:1]
    flat = next(filter(None, (_flat_source(value, m.facts) for value in rows)), None)
    if name in NORMS and flat and shape == (1, *m.shape(flat)):
        return None  # That is how a repair keeps the runtime from fusing it.
    biases = [value for value in inputs if name == "Add" and value not in rows]
    if flat is None or any(m.shape(value)[:-1] != shape[:-1] for value in rows):
        return None
    if not all(is_row(m, value, m.output) and len(m.shape(value)) < 4 for value in biases):
        return None
    for index in (index for index, value in enumerate(inputs) if value in rows):
        source = _flat_source(inputs[index], m.facts) or inputs[index]
        inputs[index] = reshape(m, source, (*m.shape(flat)[:2], m.shape(source)[-1]))
    return reshape(m, m.copy(m.root, *inputs), shape)
