"""Find the uploads that can overtake a kernel which still uses their memory.

The runtime gives an upload the memory of a tensor that is no longer needed, if it can tell that
the two have one shape. JSEP queues kernels and writes uploads at once.
"""

import functools
import operator
from collections.abc import Iterator

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.fact import Fact
from fusions.analysis.operators import RESHAPES
from fusions.graph import Type, graphs, uses
from fusions.providers.compatibility import forms
from fusions.providers.copies import Copy, Direction, copies_in
from fusions.providers.exposure import Exposure
from fusions.providers.placement import Placement
from fusions.providers.target import Target

NAME = "overtaking-upload"
EFFECT = (
    "An upload in the middle of a run can get the memory of another tensor, and overwrite it while "
    "queued kernels still use that."
)
_EVERY = -1


def exposed_uploads(placement: Placement, exposure: Exposure) -> dict[ir.Value, Copy]:
    """Return the uploads that may do so on some profile of the target."""
    facts, found = placement.facts, dict[ir.Value, Copy]()
    for own in _distinct_placements(placement, exposure):
        for graph in graphs(facts.model.graph):
            uploads = [each for each in copies_in(graph, own) if each.direction is Direction.UPLOAD]
            uploads = [each for each in uploads if facts[each.value].shape != ()]
            for each in _Order(graph, own, uploads).exposed() if uploads else ():
                readers = found[each.value].readers if each.value in found else []
                found[each.value] = each._replace(readers=[*dict.fromkeys(readers + each.readers)])
    return found


def may_go_wide(value: ir.Value, fact: Fact) -> bool:
    """Return whether the runtime may upload a tensor of its own in place of this one. The CPU
    computes fp16 in fp32, and the Cast after that is joined with one that follows."""
    is_cast = any(reader.op_type == "Cast" for reader, _ in uses(value))
    return is_cast and fact.dtype == Type.FLOAT16 and value.producer() is not None


def _distinct_placements(placement: Placement, exposure: Exposure) -> Iterator[Placement]:
    target, facts = placement.target, placement.facts
    profiles = [
        each
        for each in (*target.required, *target.bystanders)
        if not each.uploads_in_order and not exposure.stops(each)
    ]
    nodes = forms(facts) if profiles else []
    distinct = {tuple(not placement.support.miss(p, node) for node in nodes): p for p in profiles}
    return (Placement(Target(each, [each]), facts) for each in distinct.values())


class _Order:
    """What the graph says of the order of uploads and kernels. A set of uploads is a bit mask."""

    def __init__(self, graph: ir.Graph, placement: Placement, uploads: list[Copy]) -> None:
        self._graph, self._placement, self._uploads = graph, placement, uploads
        bits = {each.value: 1 << index for index, each in enumerate(uploads)}
        self._before: dict[ir.Node | None, int] = {None: 0}
        """The uploads that are sure to come before a node."""
        for node in graph:
            self._before[node] = _union(
                self._before.get(value.producer(), 0)
                | (bits.get(value, 0) if placement.reads_on_device(node, index) else 0)
                for index, value in enumerate(node.inputs)
                if value is not None
            )
        self._waiting: dict[ir.Node, int] = {}
        """The uploads that wait for a readback of what a node computes."""
        for node in reversed(graph):
            self._waiting[node] = 0
            for value in () if placement.writes_to_host(node) else node.outputs:
                readers = (self._waiting.get(reader, 0) for reader, _ in uses(value))
                self._waiting[node] |= bits.get(value, 0) | _union(readers)

    def exposed(self) -> Iterator[Copy]:
        placement, facts = self._placement, self._placement.facts
        held = [v for node in self._graph for v in node.outputs if placement.is_on_device(v)]
        threatened: dict[Fact, int] = {}
        for value in (*held, *(each.value for each in self._uploads)):
            outlives, is_done = self._lifetime(value)
            threatened[facts[value]] = threatened.get(facts[value], 0) | ~(outlives | is_done)
        for index, each in enumerate(self._uploads):
            rivals = (fact for fact, uploads in threatened.items() if uploads >> index & 1)
            own = facts[each.value]
            own = own._replace(dtype=None) if may_go_wide(each.value, own) else own
            if any(_may_be_alike(fact, own) for fact in rivals):
                yield each

    def _lifetime(self, value: ir.Value) -> tuple[int, int]:
        """Return the uploads that a tensor outlives, and those that wait for all its kernels."""
        placement = self._placement
        source = value.producer()
        is_written = placement.is_on_device(value) and source and source.op_type not in RESHAPES
        outlives = _EVERY if value.is_graph_output() else self._before.get(source, 0)
        is_done = self._waiting[source] if source and is_written else _EVERY
        for reader, index in uses(value):
            if reader.graph is self._graph and not placement.reads_on_device(reader, index):
                continue
            outlives |= self._before.get(reader, 0)
            if reader.op_type in RESHAPES and reader.graph is self._graph:
                longer, also_done = self._lifetime(reader.outputs[0])
                outlives, is_done = outlives | longer, is_done & also_done
            elif not placement.writes_to_host(reader):
                is_done &= self._waiting.get(reader, 0)
        return outlives, is_done


def _union(masks: Iterator[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _may_be_alike(a: Fact, b: Fact) -> bool:
    """The order of axes does not count, since the runtime changes the layout of images."""
    if a.dtype and b.dtype and a.dtype.bitwidth != b.dtype.bitwidth:
        return False
    if a.shape is None or b.shape is None:
        return True
    if any(leaf.is_inner for dim in (*a.shape, *b.shape) for leaf in dims.leaves(dim)):
        return len(a.shape) == len(b.shape)
    first, second = (sorted(n if isinstance(n, int) else -1 for n in f.shape or ()) for f in (a, b))
    return first == second
