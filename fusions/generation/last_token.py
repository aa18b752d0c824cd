"""`--last-token`: return the logits of the last position only."""

import onnx_ir as ir

from fusions import conventions
from fusions.analysis.sizes import LONGEST
from fusions.errors import OptionError
from fusions.graph import Type, initializer
from fusions.rewrite.names import Names
from fusions.rewrite.outputs import wrap_output

_BOUNDS = {"starts": -1, "ends": LONGEST, "axes": 1}


def require_logits(model: ir.Model) -> ir.Value:
    if (logits := conventions.logits(model)) is None:
        raise OptionError("--last-token needs an output 'logits' of [batch, tokens, words]")
    return logits


def keep_last(model: ir.Model) -> bool:
    """Return whether that changed anything. `SliceHoisting` then moves the slice up the graph."""
    logits, names = require_logits(model), Names(model)
    model.metadata_props[conventions.LAST_TOKEN] = "1"
    if logits.shape and logits.shape[1] == 1:
        return False

    def last(graph: ir.Graph, value: ir.Value, *outputs: ir.Value) -> ir.Node:
        if model.opset_imports[""] < 10:
            return ir.node("Slice", [value], {k: [n] for k, n in _BOUNDS.items()}, outputs=outputs)
        bounds = [
            initializer(names.value(f"{value.name}/{name}"), ir.tensor([number], Type.INT64))
            for name, number in _BOUNDS.items()
        ]
        for each in bounds:
            graph.register_initializer(each)
        return ir.node("Slice", [value, *bounds], outputs=outputs)

    wrap_output(model.graph, logits, names, _of_one_token, last)
    return True


def _of_one_token(value: ir.Value) -> ir.Value:
    shape = value.shape
    return ir.Value(type=value.type, shape=shape and ir.Shape([shape[0], 1, shape[2]]))
