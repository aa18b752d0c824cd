import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis import dims
from fusions.analysis.evaluate import CannotEvaluate, evaluate
from fusions.analysis.facts import Facts
from fusions.analysis.operators import BROADCASTS, QUANTIZERS, RANDOM, RESHAPES
from fusions.graph import (
    FLOATS,
    Array,
    Type,
    attribute,
    constant,
    kind,
    operands,
    sole_reader,
    subgraphs,
    uses,
)
from fusions.rewrite import Match, Replacement, any_op, cleanup
from fusions.rewrite.growth import NEGLIGIBLE
from fusions.weights import Tensor

MAX_GROWTH = 1 << 20
"""Bytes that one fold may add, in the hope that later ones take them away again."""
MAX_COMPUTED = 16 << 20
"""Bytes that one fold may read or produce in memory."""
MAX_TOTAL_COMPUTED = 96 << 20

_NEVER = RANDOM | QUANTIZERS | {"DynamicQuantizeLinear", "ImageDecoder"}
_SHRINKING = frozenset({"NonZero", "Unique", "Compress", "Slice", "Squeeze"})


def _is_decided(node: ir.Node, facts: Facts) -> bool:
    if not node.inputs or (node.op_type == "Identity" and node.outputs[0].is_graph_output()):
        return False
    if dims.static(facts[node.outputs[0]].items) is not None:
        return True
    return all(value is None or constant(value) is not None for value in node.inputs)


@cleanup(any_op(where=_is_decided))
def constant_folding(m: Match) -> Replacement:
    """Computes ahead of time what depends only on weights and fixed sizes, unless it is random,
    expands a quantized weight, or makes the file much larger."""
    node, fact = m.root, m.fact(m.output)
    if (numbers := dims.static(fact.items)) is not None:
        content = np.array(numbers, m.dtype(m.output).numpy())
        return m.constant(content.reshape(dims.static(fact.shape) or ()))
    tensors = list(map(m.weight, operands(node)))
    if not tensors or node.domain or node.op_type in _NEVER or subgraphs(node):
        return None
    outputs = [value for value in node.outputs if value.name]
    if Type.STRING in [*(t.dtype for t in tensors), *map(m.dtype, outputs)]:
        return None
    produced = _size(m, outputs, tensors)
    freed = sum(t.nbytes for v, t in zip(operands(node), tensors) if sole_reader(v) is node)
    if produced is None or produced - freed > MAX_GROWTH or _is_dequantizing(m, tensors[0]):
        return None
    if produced > NEGLIGIBLE and _is_broadcast_anyway(m):
        return None
    if (lazy := _lazily(m, tensors[0])) is not None:
        return m.constant(lazy)
    if max(produced, sum(t.nbytes for t in tensors)) > MAX_COMPUTED:
        return None
    if produced > NEGLIGIBLE and m.bytes_held + produced > MAX_TOTAL_COMPUTED:
        return None
    return dict(zip(outputs, map(m.constant, _computed(m, outputs))))


def _is_broadcast_anyway(m: Match) -> bool:
    """`NoOpElimination` drops a broadcast that its readers imply, and needs to see it for that."""
    return kind(m.root) in ("Expand", "ConstantOfShape") and all(
        kind(reader) in BROADCASTS
        and any(
            each is not m.output
            and not constant(each)
            and m.fact(each).shape == m.fact(reader.outputs[0]).shape
            for each in operands(reader)
        )
        for reader, _ in uses(m.output)
    )


def _is_dequantizing(m: Match, source: Tensor) -> bool:
    narrow = source.dtype.bitwidth <= 8 and source.dtype != Type.BOOL and source.size > 1
    return narrow and m.dtype(m.output).bitwidth > 8


def _size(m: Match, outputs: list[ir.Value], inputs: list[Tensor]) -> int | None:
    shapes = [dims.static(m.fact(value).shape) for value in outputs]
    if None in shapes:
        most = int(8 * inputs[0].size * max(1, len(inputs[0].shape))) * len(outputs)
        return most if m.root.op_type in _SHRINKING else None
    sizes = (math.prod(shape or ()) * m.dtype(v).itemsize for v, shape in zip(outputs, shapes))
    return math.ceil(sum(sizes))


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
    try:
        results = evaluate([m.root], m.facts.model)
    except CannotEvaluate as reason:
        if reason.is_general:
            m.note(f"Some constants were left for the runtime to fold: {reason}.")
        return []
    types = [m.dtype(value).numpy() for value in outputs]
    return results if [getattr(each, "dtype", None) for each in results] == types else []
