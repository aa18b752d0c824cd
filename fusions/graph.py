"""Small questions about onnx-ir graphs that every layer asks.

They are asked millions of times, so this file, and no other, reads onnx-ir's private fields.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]
Type = ir.DataType
Use = tuple[ir.Node, int]
"""A node, and the index of the input that reads a value."""

MICROSOFT = "com.microsoft"
CHECK = "fusions.check"
OWN_BRANCHES, FORMS = "fusions.branches", ("one token", "any input")
"""The names of the If that chooses between two forms of one model, and of its two graphs."""
FP16_MAX = 65504.0
FLOATS = frozenset({Type.FLOAT, Type.FLOAT16, Type.BFLOAT16, Type.DOUBLE})
INTEGERS = frozenset(
    Type.__members__[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)
)
_NOTHING: Mapping[str, str] = {}
_HOLDS_GRAPHS = frozenset({ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS})


def kind(node: ir.Node) -> str:
    """Return the operator's name, qualified by its domain unless that is the default one."""
    return f"{node._domain}.{node._op_type}" if node._domain else node._op_type


def label(node: ir.Node) -> str:
    """Return what a person would search for to find this node."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def is_check(node: ir.Node) -> bool:
    """Return whether a node belongs to a run-time check. No pass changes or removes those."""
    return (node._name or "").startswith(CHECK)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node._attributes.data.get(name)
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node._attributes.data.items()}


def metadata(node: ir.Node) -> Mapping[str, str]:
    """Read a node's metadata. `Node.metadata_props` would give each node a dictionary."""
    return node._metadata_props or _NOTHING


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """Return an optional input."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are present."""
    return [value for value in node._inputs if value is not None]


def result(node: ir.Node, index: int) -> ir.Value | None:
    """Return an optional output."""
    return node.outputs[index] if index < len(node.outputs) and node.outputs[index].name else None


def uses(value: ir.Value) -> Collection[Use]:
    """Return a live view of a value's uses.

    `Value.uses` copies them, which makes any walk quadratic once a constant is shared.
    """
    return value._uses.keys()


def is_used(value: ir.Value) -> bool:
    return bool(value._uses) or value._is_graph_output


def sole_reader(value: ir.Value) -> ir.Node | None:
    if len(value._uses) != 1 or value._is_graph_output:
        return None
    return next(iter(value._uses))[0]


def producer(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is of one of these kinds."""
    node = None if value is None else value._producer
    return node if node is not None and kind(node) in kinds else None


def producer_kinds(node: ir.Node) -> list[str]:
    return [
        kind(value._producer) for value in node._inputs if value and value._producer is not None
    ]


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor that `value` always holds. An initializer that is an input may not."""
    if value is None or value._producer is not None or value._is_graph_input:
        return None
    return value._const_value


def initializer(name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)


def array(value: ir.Value | None, limit: int = 1 << 20) -> Array | None:
    """Return the content of a constant that has at most `limit` elements."""
    tensor = constant(value)
    return None if tensor is None or tensor.size > limit else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """Return the number in a float constant of one element, whatever its rank."""
    tensor = constant(value)
    if tensor is None or tensor.dtype not in FLOATS or tensor.size != 1:
        return None
    return float(np.ravel(tensor.numpy())[0])


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for each in node._attributes.data.values():
        if each._type in _HOLDS_GRAPHS and not each.is_ref():
            found += each.value if each._type is ir.AttributeType.GRAPHS else [each.value]
    return found


def holders(graph: ir.Graph) -> list[ir.Node]:
    """Return the model's own nodes that have subgraphs. Callers may feed dummies to the inputs that
    a run does not read."""
    return [node for node in graph if subgraphs(node) and node._name != OWN_BRANCHES]


def is_form(graph: ir.Graph | None) -> bool:
    """Return whether a graph is one of two forms of a whole model."""
    return graph is not None and graph.name in FORMS


def bodies(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph, and the graph of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield every node in order, the nodes of a subgraph before the node that holds it."""
    for node in graph:
        for inner in subgraphs(node):
            yield from walk(inner)
        yield node


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for inner in subgraphs(node):
            yield from graphs(inner)


def with_contents(node: ir.Node) -> list[ir.Node]:
    found: list[ir.Node] = []
    for inner in subgraphs(node):
        found += walk(inner)
    return [*found, node]


def has_annotations(value: ir.Value) -> bool:
    """Asking for a value's `metadata_props` or `meta` would give it a dictionary."""
    return bool(value._metadata_props or value._metadata)


def detach(node: ir.Node) -> list[ir.Value]:
    """Stop a node and its subgraphs from reading anything. Return what they did read."""
    read = []
    for each in with_contents(node):
        for index, value in enumerate(each._inputs):
            if value is not None:
                del value._uses[each, index]  # type: ignore[arg-type]
                read.append(value)
        each._inputs = ()
    return read


def drop_unread_initializers(graph: ir.Graph) -> bool:
    unread = [k for k, v in graph.initializers.items() if not (is_used(v) or v.is_graph_input())]
    for name in unread:
        del graph.initializers[name]
    return bool(unread)


def count_ops(graph: ir.Graph) -> dict[str, int]:
    """Count nodes by operator name, subgraphs included."""
    return dict(sorted(Counter(node.op_type for node in walk(graph)).items()))
