from itertools import islice

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.operators import ATTENTION, GQA, MHA
from fusions.graph import Array, array, attribute, kind, operands, sole_reader, uses
from fusions.passes.operands import is_constant, is_row
from fusions.passes.projections import PROJECTIONS, Projection, packed, side_by_side
from fusions.rewrite import Match, Replacement, any_op, rule

FEWEST, MOST = 3, 4
"""With two, the Split costs as much as the product that it saves."""
_MOST_READERS, _MOST_GEMMS, _MOST_STEPS = 32, 7, 12
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


@rule(any_op(*PROJECTIONS))
def projection_packing(m: Match) -> Replacement:
    """Where three or four MatMuls read one input, as those for Q, K and V do, joins their weights
    into one MatMul and splits its result."""
    own = Projection.of(m.root)
    if own is None or len(uses(m.input())) < FEWEST or _is_packed(m.root):
        return None
    readers = [node for node, index in islice(uses(m.input()), _MOST_READERS) if index == 0]
    beside = [node for node in readers if node.graph is m.graph and not _is_packed(node)]
    later = [node for node in beside if m.position(node) > m.position(m.root)]
    others = map(Projection.of, sorted(later, key=m.position))
    parts = [own, *(each for each in others if each and each.format == own.format)][:MOST]
    if len(parts) < FEWEST:
        return None
    parts.sort(key=lambda part: _slot_in_attention(part.node))
    _require_fits(m, sum(part.tensors[0].nbytes for part in parts))
    m.include(*(part.node for part in parts))
    ends, biases = zip(*(_with_bias(m, part) for part in parts))
    whole = packed(m, parts).build(m, m.input())
    if any(bias.any() for bias in biases):
        whole = m.op.Add(whole, np.concatenate(biases))
    widths = [part.width for part in parts]
    axis = len(m.shape(whole)) - 1
    return dict(zip(ends, m.emit("Split", whole, outputs=len(parts), axis=axis, split=widths)))


@projection_packing.rule(any_op("Gemm"))
def _gemms(m: Match) -> Replacement:
    """As the blocks of a diffusion model have, which all read one embedding of the time."""
    readers = (node for node, index in islice(uses(m.input()), _MOST_READERS) if index == 0)
    later = [n for n in readers if n.graph is m.graph and m.position(n) >= m.position(m.root)]
    parts = [node for node in sorted(later, key=m.position) if _is_linear(m, node)][:_MOST_GEMMS]
    if len(parts) < FEWEST or parts[0] is not m.root:
        return None
    matrices = [m.weight(node.inputs[1]) for node in parts]
    widths = [weights.dims(matrix)[1] for matrix in matrices]
    _require_fits(m, sum(matrix.nbytes for matrix in matrices))
    m.include(*parts)
    bias = np.concatenate([m.weight(node.inputs[2]).numpy() for node in parts])
    whole = m.op.Gemm(m.input(), side_by_side(matrices), bias)
    pieces = m.emit("Split", whole, outputs=len(parts), axis=1, split=widths)
    return {node.outputs[0]: piece for node, piece in zip(parts, pieces)}


@projection_packing.rule(any_op(GQA))
def _split_inside(m: Match) -> Replacement:
    """The kernel splits Q, K and V as it turns them."""
    split, parts = m.take(m.input(), "Split"), m.root.inputs[:3]
    if split is None or tuple(split.outputs) != parts or m.site(split).axis(0, 3) != 2:
        return None
    if not all(map(sole_reader, split.outputs)) or m.site().has("q_norm_weight"):
        return None
    return dict(zip(m.root.outputs, m.copy_all(m.root, split.inputs[0], None, None)))


def _slot_in_attention(node: ir.Node) -> int:
    """Q, K and V are packed in this order, in which GroupQueryAttention can take them whole."""
    for _ in range(_MOST_STEPS):
        if (reader := sole_reader(node.outputs[0])) is None:
            break
        if kind(reader) in (ATTENTION, GQA, MHA):
            return reader.inputs.index(node.outputs[0])
        node = reader
    return 0


def _is_linear(m: Match, node: ir.Node) -> bool:
    changed = (attribute(node, name, usual) != usual for name, usual in _PLAIN_GEMM.items())
    if kind(node) != "Gemm" or any(changed) or len(operands(node)) < 3 or _is_packed(node):
        return False
    _, matrix, bias = operands(node)
    return is_constant(matrix) and is_constant(bias) and m.shape(bias) == m.shape(matrix)[1:]


def _require_fits(m: Match, size: int) -> None:
    limit = m.target.limits_of(m.target.main).binding_bytes if m.target.main else None
    m.require(not limit or size <= limit, "its weights would be too large for some adapters")


def _is_packed(node: ir.Node) -> bool:
    """Packing again would only nest the Splits."""
    reader = sole_reader(node.outputs[0])
    if reader is not None and kind(reader) == "Add":
        reader = sole_reader(reader.outputs[0])
    return reader is not None and kind(reader) == "Split"


def _with_bias(m: Match, part: Projection) -> tuple[ir.Value, Array]:
    product = part.node.outputs[0]
    reader = sole_reader(product)
    if reader is not None and kind(reader) == "Add" and reader.graph is m.graph:
        for operand in operands(reader):
            if (bias := array(operand)) is not None and is_row(m, operand, product):
                m.include(reader)
                return reader.outputs[0], bias.ravel()
    return product, np.zeros(part.width, m.dtype(product).numpy())
