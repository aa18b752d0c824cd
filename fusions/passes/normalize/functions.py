import functools
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from fusions.analysis.schemas import signature
from fusions.errors import ModelError
from fusions.graph import bodies, walk
from fusions.rewrite import Editor, planner

MAX_INLINED_NODES = 1_000_000
_MAX_CALL_DEPTH = 64


@planner()
def function_inlining(editor: Editor) -> None:
    """Replaces each call of a function that the model defines by the function's nodes, as the
    runtime does before it decides where they run."""
    editor.restructure(functools.partial(_inline, may_touch=editor.may_touch))


def _inline(model: ir.Model, may_touch: Callable[[ir.Node], bool]) -> bool:
    if not model.functions:
        return False
    if _inlined_size(model) > MAX_INLINED_NODES:
        raise ModelError(f"its functions expand beyond the limit of {MAX_INLINED_NODES:,} nodes")
    kept = {key for key, function in model.functions.items() if not _can_inline(function, model)}
    for graph in bodies(model):
        for call in walk(graph):
            if (function := model.functions.get(call.op_identifier())) is not None:
                outer = graph is model.graph
                if not _is_plain(call, function) or (outer and not may_touch(call)):
                    kept.add(call.op_identifier())
    if not InlinePass(lambda function: function.identifier() not in kept)(model).modified:
        return False
    NameFixPass()(model)
    return True


def _can_inline(function: ir.Function, model: ir.Model) -> bool:
    opsets = [model.opset_imports, *(each.opset_imports for each in model.functions.values())]
    return (
        # A function named like a real operator is its fallback, and the kernel wins.
        signature(function.domain, function.name, model.opset_imports.get(function.domain, 1))
        is None
        and all(
            o.get(domain, v) == v for domain, v in function.opset_imports.items() for o in opsets
        )
        and len(set(function.outputs)) == len(function.outputs)
        and all(value.producer() is not None for value in function.outputs)
        and all(value.name for node in walk(function.graph) for value in node.outputs)
    )


def _is_plain(call: ir.Node, function: ir.Function) -> bool:
    graph_types = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
    return (
        len(call.inputs) <= len(function.inputs)
        and len(call.outputs) == len(function.outputs)
        and all(value.name for value in call.outputs)
        and not any(each.type in graph_types for each in call.attributes.values())
    )


def _inlined_size(model: ir.Model) -> int:
    @functools.cache
    def size(graph: ir.Graph, depth: int) -> int:
        if depth > _MAX_CALL_DEPTH:
            raise ModelError(f"its functions call themselves, or nest over {_MAX_CALL_DEPTH} deep")
        callees = (model.functions.get(node.op_identifier()) for node in walk(graph))
        return sum(1 if callee is None else size(callee.graph, depth + 1) for callee in callees)

    return max(size(graph, 0) for graph in bodies(model))
