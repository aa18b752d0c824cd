"""Every place in a model that holds a tensor."""

from collections.abc import Callable, Iterator
from functools import partial

import onnx_ir as ir

from fusions.graph import bodies, graphs
from fusions.weights import Tensor

Slot = tuple[Tensor, Callable[[Tensor], None]]


def tensor_slots(model: ir.Model) -> Iterator[Slot]:
    """Yield each tensor with a function that puts another in its place."""
    for top in bodies(model):
        for graph in graphs(top):
            yield from slots_in(graph)


def slots_in(graph: ir.Graph) -> Iterator[Slot]:
    for value in graph.initializers.values():
        if value.const_value is not None:
            yield value.const_value, partial(setattr, value, "const_value")
    for node in graph:
        for each in tuple(node.attributes.data.values()):
            if each.type is ir.AttributeType.TENSOR and not each.is_ref():
                yield each.value, partial(_set_attribute, node, each)


def stand_in(original: Tensor, substitute: Tensor) -> Tensor:
    """Give `substitute` the name and the annotations of `original`."""
    substitute.name, substitute.doc_string = original.name, original.doc_string
    substitute.metadata_props.update(original.metadata_props)
    return substitute


def _set_attribute(node: ir.Node, old: ir.Attr, tensor: Tensor) -> None:
    node.attributes.add(ir.AttrTensor(old.name, tensor, old.doc_string))
