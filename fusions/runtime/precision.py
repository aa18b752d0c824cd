"""How exact each output of a model can be, going by what is computed on its own path."""

from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.graph import FLOATS, attribute, constant, operands, subgraphs, walk
from fusions.runtime.compare import TOLERANCES

_ROUNDS_ACTIVATIONS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QAttention")


class Precision(NamedTuple):
    tolerance: float = 0.0
    is_quantized: bool = False
    """Whether activations are rounded to whole steps, so that any other rounding can move one."""


def precisions(model: ir.Model) -> dict[str, Precision]:
    """A weight that is merely stored in a narrow type is the same number in every run."""
    facts = Facts(model)
    found: dict[ir.Value, Precision] = {}

    def own(value: ir.Value) -> float:
        dtype = facts[value].dtype
        return TOLERANCES[dtype.numpy().name] if dtype is not None and dtype in FLOATS else 0.0

    for value in model.graph.inputs:
        found[value] = Precision(own(value))
    for node in walk(model.graph):
        inner = [value for graph in subgraphs(node) for value in graph.outputs]
        sources = [] if node.op_type in ("Shape", "Size") else [*operands(node), *inner]
        paths = [found.get(value, Precision()) for value in sources if constant(value) is None]
        rounds = (
            node.op_type.startswith(_ROUNDS_ACTIVATIONS) or attribute(node, "accuracy_level") == 4
        )
        for value in node.outputs:
            stored = 0.0 if node.op_type == "Constant" else own(value)
            tolerance = max([stored, *(each.tolerance for each in paths)])
            found[value] = Precision(tolerance, rounds or any(each.is_quantized for each in paths))
    return {
        value.name or "": Precision(
            max(own(value), found.get(value, Precision()).tolerance) or TOLERANCES["float32"],
            found.get(value, Precision()).is_quantized,
        )
        for value in model.graph.outputs
    }
