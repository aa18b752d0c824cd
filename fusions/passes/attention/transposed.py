"""Attention whose scores are laid out as keys by queries."""

import onnx_ir as ir

from fusions.analysis.operators import RESHAPES
from fusions.analysis.views import permutation
from fusions.graph import kind, operands, sole_reader
from fusions.passes.attention.scores import trace
from fusions.rewrite import Match, Replacement, any_op, op, var
from fusions.rewrite.reshaping import reshape, swap_last_two, with_rank

scores = var()
swapped = op.Transpose(scores, ...)
over_rows, of_swapped = op.Softmax(scores, ...), op.Softmax(swapped, ...)
values, weights = var(), any_op("Softmax")
flipped = op.Transpose(weights, ...)
values_first = op.MatMul(values, flipped)


def weights_first(m: Match) -> Replacement:
    """V W^T is restated as the transpose of W V^T."""
    if not _swaps_last_two(m, m.node(flipped)) or trace(operands(m.node(weights))[0]) is None:
        return None
    if len(m.shape(m[values])) < 2:
        return None
    m.nodes.pop(m.node(weights))
    return swap_last_two(m, m.op.MatMul(m[weights], swap_last_two(m, m[values])))


def _swaps_last_two(m: Match, transpose: ir.Node) -> bool:
    perm = permutation(transpose, m.facts)
    last = len(perm) - 1
    return perm == [*range(last - 1), last, last - 1]


def softmax_over_rows(m: Match) -> Replacement:
    """A Softmax over the rows of K Q^T, transposed afterwards, is restated on Q K^T."""
    reader = sole_reader(m.output)
    while reader is not None and kind(reader) in RESHAPES:
        reader = sole_reader(reader.outputs[0])
    if reader is None or kind(reader) != "Transpose" or m.opset < 13:
        return None
    rank = len(m.shape(m.output))
    if m.site().axis(-1, rank) != rank - 2 or (restated := _transposed(m)) is None:
        return None
    return swap_last_two(m, m.op.Softmax(restated, axis=-1))


def softmax_of_swapped(m: Match) -> Replacement:
    """A Softmax of K Q^T transposed is restated on Q K^T."""
    if not _swaps_last_two(m, m.node(swapped)) or (restated := _transposed(m)) is None:
        return None
    return m.copy(m.root, restated)


def _transposed(m: Match) -> ir.Value | None:
    """Compute the scores with their last two axes swapped, from swapped operands."""
    if (found := trace(m[scores])) is None:
        return None
    product, steps = found
    m.include(product, *(step.node for step in steps))
    left, right = operands(product)
    m.require(min(len(m.shape(left)), len(m.shape(right))) >= 2, "an operand is a vector")
    result = m.op.MatMul(swap_last_two(m, right), swap_last_two(m, left))
    for step in steps:
        shape = m.shape(step.result)
        if step.kind in RESHAPES:
            same = shape[-2:] == m.shape(step.source)[-2:]
            m.require(same, "the scores are reshaped across queries or keys")
            result = reshape(m, result, (*shape[:-2], *m.shape(result)[-2:]))
        else:
            inputs = [_swapped(m, value, len(shape)) for value in operands(step.node)]
            inputs[step.slot] = result
            result = m.copy(step.node, *inputs)
    return result


def _swapped(m: Match, operand: ir.Value, rank: int) -> ir.Value:
    if all(dim == 1 for dim in m.shape(operand)):
        return operand
    return swap_last_two(m, with_rank(m, operand, rank))
