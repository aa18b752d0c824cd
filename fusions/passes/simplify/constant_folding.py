import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis import dims
from fusions.analysis.evaluate import evaluate
from fusions.analysis.operators import QUANTIZERS, RANDOM, RESHAPES
from fusions.graph import FLOATS, Array, Type, attribute, constant, operands, sole_reader, subgraphs
from fusions.rewrite import Kind, Match, Replacement, any_op, rule
from fusions.weights import Tensor

MAX_GROWTH = 1 << 20
"""Bytes that one fold may add to the model, beyond the constants that it frees."""
MAX_TOTAL_GROWTH = 32 << 20
MAX_COMPUTED = 16 << 20
"""Bytes that one fold may read or produce in memory."""
MAX_TOTAL_COMPUTED = 96 << 20

_NEVER = RANDOM | QUANTIZERS | {"Constant", "DynamicQuantizeLinear", "ImageDecoder"}
_SHRINKING = frozenset({"NonZero", "Unique", "Compress", "Slice", "Squeeze"})


@rule(any_op(), kind=Kind.CLEANUP)
def constant_folding(m: Match) -> Replacement:
    """Compute what depends only on constants and on known sizes.

    Random values, overridable initializers and quantized weights are never folded, and the
    model may grow by 1 MB a fold and 32 MB in all.
    """
    node, fact = m.root, m.fact(m.output)
    if node.op_type == "Constant" or (node.op_type == "Identity" and m.output.is_graph_output()):
        return None
    if (numbers := dims.static(fact.items)) is not None:
        content = np.array(numbers, m.dtype(m.output).numpy())
        return m.constant(content.reshape(dims.static(fact.shape) or ()))
    tensors = []
    for value in operands(node):
        if (tensor := constant(value)) is None:
            return None
        tensors.append(tensor)
    if not tensors or node.domain or node.op_type in _NEVER or subgraphs(node):
        return None
    outputs = [value for value in node.outputs if value.name]
    m.require(Type.STRING not in [*(t.dtype for t in tensors), *map(m.dtype, outputs)], "strings")
    m.require(not _is_dequantizing(m, tensors[0]), "the weight is quantized")
    produced = sum(_size(m, value, tensors) for value in outputs)
    freed = sum(t.nbytes for v, t in zip(operands(node), tensors) if sole_reader(v) is node)
    m.require(produced - freed <= MAX_GROWTH, "the model would grow")
    if (lazy := _lazily(m, tensors[0])) is not None:
        _spend(m, "growth", produced - freed, MAX_TOTAL_GROWTH)
        return m.constant(lazy)
    m.require(max(produced, sum(t.nbytes for t in tensors)) <= MAX_COMPUTED, "it is too large")
    _spend(m, "growth", produced - freed, MAX_TOTAL_GROWTH)
    on_disk = any(isinstance(tensor, weights.Streamed) for tensor in tensors)
    _spend(m, "memory", produced if on_disk else produced - freed, MAX_TOTAL_COMPUTED)
    return dict(zip(outputs, map(m.constant, _computed(m, outputs))))


def _is_dequantizing(m: Match, source: Tensor) -> bool:
    narrow = source.dtype.bitwidth <= 8 and source.dtype != Type.BOOL and source.size > 1
    return narrow and m.dtype(m.output).bitwidth > 8


def _size(m: Match, output: ir.Value, inputs: list[Tensor]) -> int:
    shape = dims.static(m.fact(output).shape)
    if shape is None:
        m.require(m.root.op_type in _SHRINKING, "the size of its result is unknown")
        return int(8 * inputs[0].size * max(1, len(inputs[0].shape)))
    return math.ceil(math.prod(shape) * m.dtype(output).itemsize)


def _spend(m: Match, budget: str, amount: int, limit: int) -> None:
    spent = m.workspace.memo.get(budget, 0) + amount
    m.require(amount <= 1024 or spent <= limit, f"the {budget} budget is spent")
    m.workspace.memo[budget] = spent


def _lazily(m: Match, source: Tensor) -> Tensor | None:
    """Describe a new form of a large weight, to be computed while it is written."""
    node, shape = m.root, dims.static(m.fact(m.output).shape)
    if source.nbytes < 1 << 16 or source.dtype.bitwidth < 8 or shape is None:
        return None
    if node.op_type in RESHAPES:
        return weights.reshaped(source, shape)
    if node.op_type == "Transpose":
        perm = tuple(attribute(node, "perm", range(len(shape))[::-1]))
        if perm == (1, 0):
            return weights.transposed(source)
        return weights.whole(("transpose", perm), lambda a: a.transpose(perm), source, shape=shape)
    if node.op_type == "Cast" and {source.dtype, m.dtype(m.output)} <= FLOATS - {Type.BFLOAT16}:
        return weights.cast(source, m.dtype(m.output))
    return None


def _computed(m: Match, outputs: Sequence[ir.Value]) -> list[Array]:
    key = m.workspace.computation(m.root, m.graph)
    results: list[Array] | None = m.workspace.memo.get(key)
    if results is None:
        results = m.need(evaluate([m.root], m.workspace.model), "the runtime cannot compute it")
        if sum(np.size(each) for each in results) <= 1024:
            m.workspace.memo[key] = results
    for value, content in zip(outputs, results):
        m.require(getattr(content, "dtype", None) == m.dtype(value).numpy(), "NumPy lacks its type")
    return results
