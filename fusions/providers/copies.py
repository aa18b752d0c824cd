"""The tensors that cross between the CPU's memory and the device's in each run."""

import enum
from typing import NamedTuple

import onnx_ir as ir

from fusions.graph import graphs, uses
from fusions.providers.placement import Placement, becomes_initializer


class Direction(enum.StrEnum):
    READBACK = "readback"
    UPLOAD = "upload"
    INPUT = "input"
    """A model input that only the device reads. The runtime uploads it with no Memcpy node."""


class Copy(NamedTuple):
    value: ir.Value
    direction: Direction
    readers: list[ir.Node]
    """The nodes that read the value on the far side."""


def copies(placement: Placement) -> list[Copy]:
    """Return the copies in every graph, subgraphs included, in the order of first use."""
    return [c for graph in graphs(placement.facts.model.graph) for c in copies_in(graph, placement)]


def copies_in(graph: ir.Graph, placement: Placement) -> list[Copy]:
    found = []
    for value in dict.fromkeys(v for node in graph for v in node.inputs if v is not None):
        if not (value.is_initializer() or becomes_initializer(value.producer())):
            found += copies_of(value, graph, placement)
    return found


def copies_of(value: ir.Value, graph: ir.Graph, placement: Placement) -> list[Copy]:
    on_device: list[ir.Node] = []
    on_host: list[ir.Node] = []
    for node, index in uses(value):
        if node.graph is graph:
            (on_device if placement.reads_on_device(node, index) else on_host).append(node)
    if value.producer() is None or value.graph is not graph:
        if on_device and on_host:
            return [Copy(value, Direction.UPLOAD, on_device)]
        fed = value.is_graph_input() and value.graph is placement.facts.model.graph
        return [Copy(value, Direction.INPUT, on_device)] if on_device and fed else []
    if placement.is_on_device(value):
        return [Copy(value, Direction.READBACK, on_host)] if on_host else []
    return [Copy(value, Direction.UPLOAD, on_device)] if on_device else []
