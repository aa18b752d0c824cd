"""Compute in fp16 wherever that is safe, with as few casts as that allows."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.operators import NORMS, REDUCTIONS
from fusions.analysis.schemas import signature_of
from fusions.graph import (
    FLOATS,
    FP16_MAX,
    INTEGERS,
    Type,
    attribute,
    constant,
    is_used,
    operands,
    producer,
    sole_reader,
    subgraphs,
)
from fusions.lossy.matrices import unflipped
from fusions.passes.lower.cut import Network
from fusions.passes.operands import largest
from fusions.passes.repair.mending import mended
from fusions.providers.hazard import FP16_STATISTICS, Way
from fusions.rewrite import Editor, Match, Replacement

_HEAVY = {"MatMul", "MatMulNBits", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU"}
_HEAVY |= {"MultiHeadAttention", "GroupQueryAttention", "Attention", "GatherBlockQuantized"}
_AMPLIFYING = {*REDUCTIONS, "GlobalAveragePool", "Pow", "Exp"} - {"ReduceMax", "ReduceMin"}
"""Their results leave the range long before their inputs do."""
_EXACTING = {"Sin", "Cos", "Tan", "Floor", "Ceil", "Round", "Mod", "Range", "CumSum", "GridSample"}
"""They take angles, positions or counts, in which the fourth digit matters."""
_FEW = 256
"""More numbers than this are weights."""
_LEAST_EPSILON = 1e-9
_MANY_TERMS = 1024
_WIDEST = 256 << 20
"""The bytes that a matrix may take in memory for the sake of precision alone."""
_SMALLEST = 2.0**-14
_HALF, _WIDE = "fp16", "fp32"


def halve(editor: Editor, extreme: set[ir.Value]) -> None:
    """The `extreme` values may come near the limits of fp16."""
    nodes = [node for node in editor.nodes() if _in_fp32(editor, node)]
    wide = _needing_fp32(editor, nodes, extreme)
    half = _fewest_casts(editor, nodes, wide)
    for node in nodes:
        if editor.has(node) and not (node in half and editor.apply(node, _in_half)):
            editor.apply(node, _with_narrow_weights, quietly=True)
    for node in editor.nodes("Cast"):
        editor.apply(node, _without_round_trip, quietly=True)


def _without_round_trip(m: Match) -> Replacement:
    is_narrowing = (m.dtype(m.input()), m.dtype(m.output)) == (Type.FLOAT, Type.FLOAT16)
    return _operand(m, m.input()) if is_narrowing else None


def _in_fp32(editor: Editor, node: ir.Node) -> list[ir.Value]:
    values = (*operands(node), *filter(is_used, node.outputs))
    return [value for value in values if editor.facts[value].dtype == Type.FLOAT]


def _needing_fp32(editor: Editor, nodes: list[ir.Node], extreme: set[ir.Value]) -> set[ir.Node]:
    wide = _exact_arithmetic(editor, nodes)
    for node in (node for node in nodes if node not in wide):
        values = _in_fp32(editor, node)
        unfit = node.op_type in _AMPLIFYING or subgraphs(node) or _is_float_cast(editor, node)
        unfit = unfit or _is_last_product(node) or _is_long_average(editor, node)
        if unfit or extreme.intersection(values) or not editor.would_apply(node, _in_half):
            wide.add(node)
    return wide


def _exact_arithmetic(editor: Editor, nodes: list[ir.Node]) -> set[ir.Node]:
    """Find all that leads to an angle or an index, and all that is computed from integers alone."""
    counted: set[ir.Node] = set()
    for node in (node for node in nodes if node.op_type not in _HEAVY):
        inputs = [v for v in operands(node) if v in _in_fp32(editor, node) and not constant(v)]
        is_start = node.op_type == "Cast" and editor.facts[node.inputs[0]].dtype in INTEGERS
        if is_start or (inputs and all(value.producer() in counted for value in inputs)):
            counted.add(node)
    pending = [source for node in nodes for source in _exacted_by(editor, node)]
    exact: set[ir.Node] = set()
    while pending:
        node = pending.pop()
        if node not in exact and not _reads_weights(node):
            exact.add(node)
            pending += filter(None, (value.producer() for value in _in_fp32(editor, node)))
    return exact | counted


def _exacted_by(editor: Editor, node: ir.Node) -> Iterator[ir.Node]:
    to_integer = node.op_type == "Cast" and attribute(node, "to") in INTEGERS
    if node.op_type in _EXACTING or to_integer:
        yield node
    for index, value in enumerate(node.inputs):
        source = value and editor.facts[value].dtype == Type.FLOAT and value.producer()
        if source and not _takes_half(editor.facts.model, node, index):  # Such as Resize's scales.
            yield source


def _takes_half(model: ir.Model, node: ir.Node, index: int) -> bool:
    signature = signature_of(node, model)
    return signature is None or signature.admits(signature.input(index)[1]) != {"float"}


def _reads_weights(node: ir.Node) -> bool:
    sizes = (tensor.size for value in operands(node) if (tensor := constant(value)))
    return max(sizes, default=0) > (_FEW if node.op_type in _HEAVY else weights.SMALL)


def _is_last_product(node: ir.Node) -> bool:
    """GPUs add in fp16, and a Softmax magnifies what that does to logits: it is most of the error
    of a language model."""
    if node.op_type != "MatMul" or (shape := _matrix_shape(operands(node)[1])) is None:
        return False
    reader = sole_reader(result := node.outputs[0])
    result = reader.outputs[0] if reader and reader.op_type == "Add" else result
    return result.is_graph_output() and 4 * math.prod(shape) <= _WIDEST


def _is_long_average(editor: Editor, node: ir.Node) -> bool:
    """Thousands of attention weights are each too small to move a sum in fp16."""
    if node.op_type != "MatMul" or not producer(node.inputs[0], "Softmax"):
        return False
    *_, terms = editor.facts[node.inputs[0]].shape or (0,)
    return isinstance(terms, int) and terms >= _MANY_TERMS


def _matrix_shape(value: ir.Value) -> tuple[int, ...] | None:
    tensor = constant(unflipped(value)[0])
    return None if tensor is None else weights.dims(tensor)


def _is_float_cast(editor: Editor, node: ir.Node) -> bool:
    dtypes = {editor.facts[value].dtype for value in (*node.inputs, *node.outputs)}
    return node.op_type == "Cast" and dtypes <= FLOATS


def _fewest_casts(editor: Editor, nodes: list[ir.Node], wide: set[ir.Node]) -> set[ir.Node]:
    """Products are in fp16 if they can be. A tensor costs a cast if its nodes are on both sides."""
    network, ends = Network(), dict[ir.Value, list[object]]()
    for node in nodes:
        values = _in_fp32(editor, node)
        dtypes = {editor.facts[value].dtype for value in (*node.inputs, *node.outputs)}
        if _is_float_cast(editor, node) and Type.FLOAT16 in dtypes:
            network.connect(node, _HALF)
        elif node in wide:
            network.connect(_WIDE, node)
        elif node.op_type in _HEAVY or _reads_weights(node):
            network.connect(node, _HALF)
        for value in (value for value in values if constant(value) is None):
            is_outer = value.is_graph_input() or value.is_graph_output()
            ends.setdefault(value, [_WIDE] * is_outer).append(node)
    for value, sharers in ends.items():
        network.connect((value, _WIDE), (value, _HALF), 1)
        for each in sharers:
            network.connect(each, (value, _WIDE))
            network.connect((value, _HALF), each)
    return set(nodes) - wide - network.source_side(_WIDE, _HALF)


def _in_half(m: Match) -> Replacement:
    node, changes = m.root, dict[str, object]()
    m.excuses.add(FP16_STATISTICS)  # The ranges were measured, and the epsilon is raised.
    is_wide = [m.fact(value).dtype == Type.FLOAT for value in node.outputs]
    if node.op_type == "Cast" and is_wide[0]:
        changes["to"] = int(Type.FLOAT16)
    if node.op_type == "ConstantOfShape":
        fill = attribute(node, "value", ir.tensor([0.0], Type.FLOAT))
        changes["value"] = _narrowed(m, fill)
    if (
        node.op_type.removeprefix("Skip") in NORMS
        and attribute(node, "epsilon", 1) < _LEAST_EPSILON
    ):
        changes["epsilon"] = _LEAST_EPSILON
    inputs = (
        _operand(m, value) if value and _takes_half(m.facts.model, node, index) else value
        for index, value in enumerate(node.inputs)
    )
    results = m.copy_all(node, *inputs, **changes)
    if is_wide[0] and m.dtype(results[0]) != Type.FLOAT16:
        return None
    results = mended(m, results, without=set(Way) - {Way.FORMULA})
    pairs = zip(node.outputs, results, is_wide)
    return {old: m.cast(new, Type.FLOAT) if wide and new.name else new for old, new, wide in pairs}


def _operand(m: Match, value: ir.Value) -> ir.Value:
    if m.dtype(value) != Type.FLOAT:
        return value
    if (tensor := constant(value)) is not None:
        return m.constant(_narrowed(m, tensor))
    cast = producer(value, "Cast")
    is_widened = cast is not None and m.dtype(cast.inputs[0]) == Type.FLOAT16
    return operands(cast)[0] if cast and is_widened else m.cast(value, Type.FLOAT16)


def _narrowed(m: Match, tensor: weights.Tensor) -> weights.Tensor:
    most = max(map(largest, weights.blocks(tensor)), default=0)
    fits = most == 0 or _SMALLEST <= most <= FP16_MAX or (most == math.inf and tensor.size == 1)
    m.require(fits, "a constant is outside the range of fp16")
    if tensor.size <= _FEW:
        return ir.Tensor(tensor.numpy().astype(np.float16))
    return weights.cast(tensor, Type.FLOAT16)


def _with_narrow_weights(m: Match) -> Replacement:
    """A node that stays in fp32 still stores its weights in fp16. They are widened on loading."""
    large = [v for v in operands(m.root) if (t := constant(v)) and t.size > _FEW]
    large = [value for value in large if m.dtype(value) == Type.FLOAT]
    if not large or m.root.op_type not in (*_HEAVY, "Gather", "Transpose"):
        return None
    inputs = (m.cast(_operand(m, v), Type.FLOAT) if v in large else v for v in m.root.inputs)
    return dict(zip(m.root.outputs, m.copy_all(m.root, *inputs)))
