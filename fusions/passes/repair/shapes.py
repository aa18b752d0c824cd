"""The same operator on tensors of other shapes."""

import math

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.axes import reduced_axes, softmax_axis
from fusions.analysis.dims import Shape
from fusions.analysis.evaluate import CannotEvaluate, evaluate
from fusions.analysis.fact import Site
from fusions.analysis.operators import REDUCTIONS
from fusions.graph import constant, operands
from fusions.passes.repair.pieces import Outputs, cropped, first, padded
from fusions.rewrite import Match
from fusions.rewrite.lengths import shape_of, sizes
from fusions.rewrite.reshaping import expand, reshape

_MOST_ROWS = 65_535
_NEUTRAL = {"ReduceMin": math.inf, "ReduceProd": 1.0}
_NEUTRAL |= dict.fromkeys(("ReduceMax", "ReduceLogSumExp", "Softmax"), -math.inf)


def precomputed(m: Match, node: Site) -> Outputs:
    results = [(value, dims.static(m.shape(value))) for value in node.node.outputs if value.name]
    if all(shape is not None and 0 in shape for _, shape in results):
        return [m.constant(np.zeros(shape or (), m.dtype(v).numpy())) for v, shape in results]
    shape = dims.static(node.shape())
    if shape is None or 0 not in shape or not all(map(constant, operands(node.node)[1:])):
        return None
    try:
        given = {first(node): np.zeros(shape, node.dtype().numpy())}
        return list(map(m.constant, evaluate([node.node], m.facts.model, given)))
    except CannotEvaluate:
        return None


def one_more_row(m: Match, node: Site) -> Outputs:
    op, shape = node.node.op_type, node.shape()
    doubtful = [axis for axis, length in enumerate(shape) if not m.sizes.positive(length)]
    gone = reduced_axes(node) if op in REDUCTIONS else []
    if op not in (*REDUCTIONS, "Softmax"):
        doubtful = doubtful[:1]
        if (
            doubtful != [0]
            or len(node.node.outputs) > 1
            or op in ("ScatterND", "Gemm", "GatherND", "Pad")
        ):
            return None
    if op == "ReduceMean" and not set(gone).isdisjoint(doubtful):
        return None
    fill = _NEUTRAL.get(op, 0.0)
    if not node.dtype().is_floating_point():
        fill = int(np.clip(fill, node.dtype().min, node.dtype().max))
    result = m.copy(node.node, padded(m, first(node), dict.fromkeys(doubtful, (0, 1)), fill))
    shift = [] if node.attribute("keepdims", 1) else gone
    kept = (axis - sum(each < axis for each in shift) for axis in doubtful if axis not in gone)
    return cropped(m, result, dict.fromkeys(kept, (0, 1)))


def equal_ranks(m: Match, node: Site) -> Outputs:
    rank = len(m.shape(node.node.outputs[0]))
    lacking = ((value, list(range(rank - len(m.shape(value))))) for value in operands(node.node))
    return m.copy(node.node, *(m.op.Unsqueeze(v, axes=axes) if axes else v for v, axes in lacking))


def another_axis(m: Match, node: Site) -> Outputs:
    source, op = first(node), node.node.op_type
    if op in REDUCTIONS:
        if reduced_axes(node):
            return None
        rank = len(node.shape())
        return m.copy(node.node, m.op.Unsqueeze(source, axes=[rank]), axes=[rank], keepdims=0)
    lifted = [m.op.Unsqueeze(value, axes=[0]) for value in operands(node.node)]
    if op == "MatMul":
        left, right = operands(node.node)
        right = right if len(m.shape(right)) > 1 else m.op.Unsqueeze(right, axes=[1])
        result = m.op.MatMul(left if len(m.shape(left)) > 1 else lifted[0], right)
    else:
        result = m.copy(node.node, *lifted, axis=1)
    return reshape(m, result, m.shape(node.node.outputs[0]))


def flattened(m: Match, node: Site) -> Outputs:
    rows = m.op.Flatten(first(node), axis=softmax_axis(node))
    result, shape = m.copy(node.node, rows, axis=1), node.shape()
    if not all(map(m.sizes.positive, shape)):
        # A 0 tells Reshape to copy its source's length, so the source must be empty there too.
        lead = [m.sizes.minimum(length, 1) for length in shape[:-1]]
        line = m.op.Reshape(m.op.Flatten(result, axis=0), [*(1 for _ in lead), -1])
        result = m.op.Expand(line, sizes(m, (*lead, 1)))
    return m.op.Reshape(result, shape_of(m, first(node)))


def full_operands(m: Match, node: Site) -> Outputs:
    shapes = _full_shapes(m, node)
    if any(len(node.shape(name)) > len(shape) for name, shape in shapes.items()):
        return None
    wide = {name: expand(m, node.value(name), shape) for name, shape in shapes.items()}
    return m.copy_all(node.node, **wide)


def _full_shapes(m: Match, node: Site) -> dict[str, Shape]:
    shape = node.shape()
    match node.node.op_type:
        case "Gemm":
            return {"C": (1,)}
        case "MatMul":
            lead = m.shape(node.node.outputs[0])[:-2]
            stacks = {name: node.shape(name) for name in "AB" if len(node.shape(name)) > 2}
            return {k: (*lead[2 - len(v) :], *v[-2:]) for k, v in stacks.items()}
        case "Pow":
            return dict.fromkeys(("X", "Y"), m.shape(node.node.outputs[0]))
        case "RotaryEmbedding":
            return dict.fromkeys(("cos_cache", "sin_cache"), (shape[0], *node.shape(1)[1:]))
        case "LinearAttention":
            return {"beta": (*node.shape("beta")[:-1], node.count("kv_num_heads"))}
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            return {"skip": shape}
    affine = (node.signature.input(index)[0] for index in node.present()[1:])
    return dict.fromkeys(affine, shape[node.axis(-1, len(shape)) :])


def in_pieces(m: Match, node: Site) -> Outputs:
    """The runtime's kernels take at most 65,535 workgroups in one direction."""
    count = node.fixed(0, 0)
    if node.has("Z"):
        return None
    pieces = [
        m.op.Slice(first(node), starts=[start], ends=[start + _MOST_ROWS], axes=[0])
        for start in range(0, count, _MOST_ROWS)
    ]
    results: list[ir.Value] = [m.copy(node.node, piece) for piece in pieces]
    return m.op.Concat(*results, axis=0)
