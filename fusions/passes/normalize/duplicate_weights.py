from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import starmap

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.graph import FLOATS, Type, constant, operands, uses
from fusions.rewrite import Editor, Match, planner
from fusions.rewrite.own_constants import is_needed_copy

_SAMPLE, _CORNER, _COMPARED = 1024, 8, 32 << 20


@planner()
def weight_deduplication(editor: Editor) -> None:
    """Stores equal weights once, and so a table and the projection that is its transpose."""
    duplicates: dict[ir.Value, ir.Value] = {}
    for graph in editor.graphs():
        candidates = [
            value
            for value in graph.initializers.values()
            if (tensor := constant(value)) is not None
            and _is_comparable(tensor)
            and not value.is_graph_output()
            and not is_needed_copy(value, editor.target)
            and all(editor.may_touch(reader) for reader, _ in uses(value))
        ]
        for alike in _groups(candidates, _outline):
            # A large one is read whole only if its start matches another's.
            small = _tensor(alike[0]).nbytes <= _SAMPLE
            for first, *rest in [alike] if small else _groups(alike, weights.digest):
                duplicates |= dict.fromkeys(rest, first)
    editor.merge(duplicates)
    tables = _matrices(editor, "Gather", 0)
    for matrix, products in _matrices(editor, "MatMul", 1).items() if tables else ():
        visible = (each for each in tables if each.graph in (matrix.graph, editor.graphs()[0]))
        table = next((t for t in visible if _are_transposes(_tensor(t), _tensor(matrix))), None)
        if table is None or len(products) < len(uses(matrix)):
            continue
        for node in products:
            editor.apply(node, partial(_through_transpose, table=table), quietly=True)


def _matrices(editor: Editor, op_type: str, slot: int) -> dict[ir.Value, list[ir.Node]]:
    found = defaultdict(list)
    for node in editor.nodes(op_type):
        tensor = constant(value := operands(node)[slot])
        is_matrix = tensor is not None and len(tensor.shape) == 2 and tensor.dtype in FLOATS
        if tensor and is_matrix and tensor.size > weights.SMALL and _is_comparable(tensor):
            found[value].append(node)
    return found


def _are_transposes(table: weights.Tensor, matrix: weights.Tensor) -> bool:
    if (table.dtype, weights.dims(table)) != (matrix.dtype, weights.dims(matrix)[::-1]):
        return False
    corner, other = (weights.rows(each, 0, _CORNER)[:, :_CORNER] for each in (table, matrix))
    pairs = zip(*(weights.blocks(each, _COMPARED) for each in (table, weights.transposed(matrix))))
    return np.array_equal(corner, other.T) and all(starmap(np.array_equal, pairs))


def _through_transpose(m: Match, table: ir.Value) -> ir.Value:
    """The runtime transposes a constant when it loads the model, so a run takes no longer."""
    return m.op.MatMul(m.input(), m.op.Transpose(table, perm=[1, 0]))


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
