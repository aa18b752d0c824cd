from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import onnx_ir as ir

from fusions import weights
from fusions.graph import Type, constant, uses
from fusions.rewrite import Editor, planner

_SAMPLE = 1024


@planner()
def weight_deduplication(editor: Editor) -> None:
    """Stores equal weights once."""
    duplicates: dict[ir.Value, ir.Value] = {}
    for graph in editor.graphs():
        candidates = [
            value
            for value in graph.initializers.values()
            if (tensor := constant(value)) is not None
            and _is_comparable(tensor)
            and not value.is_graph_output()
            and all(editor.may_touch(reader) for reader, _ in uses(value))
        ]
        for alike in _groups(candidates, _outline):
            # A large one is read whole only if its start matches another's.
            small = _tensor(alike[0]).nbytes <= _SAMPLE
            for first, *rest in [alike] if small else _groups(alike, weights.digest):
                duplicates |= dict.fromkeys(rest, first)
    editor.merge(duplicates)


def _is_comparable(tensor: weights.Tensor) -> bool:
    """A large weight that a pass has changed would have to be computed. Its recipe is unique."""
    is_costly = isinstance(tensor, weights.Derived) and tensor.size > weights.SMALL
    return tensor.dtype != Type.STRING and not is_costly


def _tensor(value: ir.Value) -> weights.Tensor:
    assert value.const_value is not None
    return value.const_value


def _groups(
    values: Iterable[ir.Value], key: Callable[[weights.Tensor], Hashable]
) -> list[list[ir.Value]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(_tensor(value))].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _outline(tensor: weights.Tensor) -> Hashable:
    if isinstance(tensor, weights.Stored):
        start = tensor.source.read(tensor.offset, min(_SAMPLE, tensor.nbytes))
    else:
        start = bytes(next(weights.chunks(tensor), b"")[:_SAMPLE])
    return tensor.dtype, weights.dims(tensor), start
