from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import onnx_ir as ir

from fusions import weights
from fusions.graph import Type, constant, drop_unread_initializers, graphs, uses
from fusions.rewrite import Pass, Stage, Workspace, transform

_SAMPLE = 1024


@transform(stage=Stage.NORMALIZE)
def weight_deduplication(workspace: Workspace, this: Pass) -> bool:
    """Keep one of each set of equal constants. A large one is read only if its start matches."""
    changed = False
    for graph in graphs(workspace.model.graph):
        candidates = [
            value
            for value in graph.initializers.values()
            if (tensor := constant(value)) is not None
            and tensor.dtype != Type.STRING
            and not value.is_graph_output()
            and all(this.may_touch(workspace, reader) for reader, _ in uses(value))
        ]
        for alike in _groups(candidates, _outline):
            small = _tensor(alike[0]).nbytes <= _SAMPLE
            for first, *rest in [alike] if small else _groups(alike, weights.digest):
                for value in rest:
                    value.replace_all_uses_with(first)
        changed |= drop_unread_initializers(graph)
    return changed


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
