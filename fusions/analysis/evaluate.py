"""Compute with constants on ONNX Runtime's CPU provider, so that folding changes no result."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from fusions.analysis.operators import COMPARISONS, SELECTIONS
from fusions.analysis.schemas import signature_of
from fusions.errors import RunError
from fusions.graph import FLOATS, Array, constant, operands
from fusions.installed import onnxruntime

_OLDEST_OPSET = 7
_SMALL = 4096
_EXACT = frozenset(
    {*SELECTIONS, *COMPARISONS, "Concat", "Where", "ConstantOfShape", "Trilu", "Pad"}
    | {"Add", "Sub", "Mul", "Neg", "Abs", "Not", "And", "Or"}
)


class CannotEvaluate(Exception):
    def __init__(self, reason: str, *, is_general: bool) -> None:
        super().__init__(reason)
        self.is_general = is_general
        """Whether the installed runtime is the cause, rather than these nodes."""


def evaluate(
    nodes: Sequence[ir.Node], model: ir.Model, given: Mapping[ir.Value, Array] | None = None
) -> list[Array]:
    """Run nodes on constants and `given`, and return the last one's outputs."""
    names: dict[ir.Value, str] = {}
    graph = onnx.GraphProto(name="constants")
    for node in nodes:
        for value in operands(node):
            if value not in names:
                content = given[value] if given and value in given else constant(value)
                tensor = ir.serde.serialize_tensor(ir.tensor(content))  # type: ignore[arg-type]
                tensor.name = names[value] = f"v{len(names)}"
                graph.initializer.append(tensor)
        for value in node.outputs:
            names[value] = f"v{len(names)}" if value.name else ""
        graph.node.add(
            op_type=node.op_type,
            input=["" if value is None else names[value] for value in node.inputs],
            output=[names[value] for value in node.outputs],
            attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
        )
    graph.output.extend(onnx.ValueInfoProto(name=names[v]) for v in nodes[-1].outputs if v.name)
    # The oldest opset with these versions of the operators, since the model's may be too new.
    versions = (found.since for node in nodes if (found := signature_of(node, model)))
    opset = min(max(_OLDEST_OPSET, *versions, 0), model.opset_imports[""])
    imports = [onnx.helper.make_opsetid("", opset)]
    encoded = onnx.ModelProto(ir_version=10, graph=graph, opset_import=imports).SerializeToString()
    return _remembered(encoded) if len(encoded) < _SMALL and not given else _run(encoded)


def _run(model: bytes) -> list[Array]:
    try:
        runtime = onnxruntime()
    except RunError as error:
        return _without_runtime(onnx.ModelProto.FromString(model), str(error))
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return list(session.run(None, {}))
    except Exception as error:  # The runtime's errors share no narrower base.
        reason = f"onnxruntime {runtime.__version__} is too old for their opset"
        raise CannotEvaluate(reason, is_general="opset" in str(error).lower()) from error


def _without_runtime(model: onnx.ModelProto, lack: str) -> list[Array]:
    """onnx's own evaluator serves for what every implementation computes alike."""
    from onnx.reference import ReferenceEvaluator

    floats = all(each.data_type in FLOATS for each in model.graph.initializer)
    for node in model.graph.node:
        widens = node.op_type == "Cast" and node.attribute[0].i in FLOATS
        if not (node.op_type in _EXACT or widens or (floats and node.op_type in ("Div", "Sqrt"))):
            raise CannotEvaluate(lack, is_general=True)
    try:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, ReferenceEvaluator(model).run(None, {})))
    except Exception as error:  # Its operators raise whatever numpy does.
        raise CannotEvaluate(str(error), is_general=False) from error


_remembered = functools.lru_cache(maxsize=32)(_run)
"""The layers of a model compute the same few numbers."""
