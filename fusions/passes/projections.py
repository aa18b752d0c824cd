"""A product with constant weights, plain or quantized, as one thing that passes can rearrange."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.graph import Array, Type, attribute, attributes, constant, kind
from fusions.rewrite import Match
from fusions.weights import Tensor

QUANTIZED = "com.microsoft.MatMulNBits"
PROJECTIONS = ("MatMul", QUANTIZED)
_PLAIN_INPUTS = 4
"""The input, the blocks, their scales and their zero points; no group indices and no bias."""


@dataclasses.dataclass(frozen=True)
class Projection:
    node: ir.Node
    tensors: tuple[Tensor, ...]
    """A matrix of [inputs, outputs]; or the quantized blocks, scales and any zero points, each of
    which holds one output after another."""
    width: int

    @classmethod
    def of(cls, node: ir.Node | None) -> "Projection | None":
        if node is None or kind(node) not in PROJECTIONS or any(node.inputs[_PLAIN_INPUTS:]):
            return None
        found = [constant(value) for value in node.inputs[1:] if value is not None]
        tensors = tuple(tensor for tensor in found if tensor is not None)
        if len(tensors) < len(found) or not tensors:
            return None
        if kind(node) == QUANTIZED:
            width = attribute(node, "N")
            fits = width and all(t.size % width == 0 and t.dtype.bitwidth >= 8 for t in tensors)
            return cls(node, tensors, width) if fits else None
        shape = weights.dims(tensors[0])
        return cls(node, tensors, shape[1]) if len(shape) == 2 else None

    @property
    def is_quantized(self) -> bool:
        return kind(self.node) == QUANTIZED

    @property
    def format(self) -> Hashable:
        """Projections of one input can be packed if they agree in this."""
        settings = tuple(sorted(item for item in attributes(self.node).items() if item[0] != "N"))
        return kind(self.node), settings, tuple(tensor.dtype for tensor in self.tensors)

    def build(self, m: Match, source: ir.Value) -> ir.Value:
        size = {"N": self.width} if self.is_quantized else {}
        return m.copy(self.node, source, *self.tensors, **size)

    def with_outputs(self, m: Match, order: Array) -> "Projection":
        """Return the projection whose i-th output is this one's `order[i]`-th."""
        recipe = "outputs", order.tobytes()
        if not self.is_quantized:
            matrix = self.tensors[0]
            shape = weights.dims(matrix)
            taken = weights.by_rows(recipe, lambda a: a.take(order, 1), matrix, shape=shape)
            return self._with(taken)

        def move(content: Array) -> Array:
            return content.reshape(self.width, -1)[order]

        return self._with(*(_whole(m, recipe, move, tensor) for tensor in self.tensors))

    def with_inputs(self, m: Match, order: Array) -> "Projection":
        """Return the projection whose i-th input is this one's `order[i]`-th."""
        recipe = "inputs", order.tobytes()
        if not self.is_quantized:
            return self._with(_whole(m, recipe, lambda a: a[order], *self.tensors))
        block, bits = attribute(self.node, "block_size"), attribute(self.node, "bits", 4)
        blocks = order[::block] // block
        in_blocks = np.array_equal(order, (blocks[:, None] * block + np.arange(block)).ravel())
        m.require(in_blocks, "the heads do not consist of whole quantization blocks")

        def move(content: Array) -> Array:
            return content.reshape(self.width, len(blocks), -1)[:, blocks]

        def move_packed(content: Array) -> Array:
            spread = np.unpackbits(content.reshape(self.width, -1), axis=1, bitorder="little")
            used = spread[:, : len(blocks) * bits]
            used[:] = move(used).reshape(used.shape)
            return np.packbits(spread, axis=1, bitorder="little")

        codes, scales, *zero_points = self.tensors
        moved = [_whole(m, recipe, move, tensor) for tensor in (codes, scales)]
        for tensor in zero_points:
            how = move_packed if tensor.dtype == Type.UINT8 else move
            moved.append(_whole(m, (recipe, "zero points"), how, tensor))
        return self._with(*moved)

    def _with(self, *tensors: Tensor) -> "Projection":
        return dataclasses.replace(self, tensors=tensors)


def packed(m: Match, parts: Sequence[Projection]) -> Projection:
    """Return one projection whose outputs are those of all parts."""
    first, width = parts[0], sum(part.width for part in parts)
    tensors: list[Tensor] = []
    for alike in zip(*(part.tensors for part in parts)):
        rows, *rest = weights.dims(alike[0])
        if first.is_quantized:
            shape = (rows * width // first.width, *rest)
            joined = _whole(m, "stacked", lambda *a: np.concatenate(a, None), *alike, shape=shape)
        else:
            joined = side_by_side(alike)
        tensors.append(joined)
    return Projection(first.node, tuple(tensors), width)


def side_by_side(matrices: Sequence[Tensor]) -> Tensor:
    heights, widths = zip(*map(weights.dims, matrices))
    shape = heights[0], sum(widths)
    return weights.by_rows("packed", lambda *rows: np.hstack(rows), *matrices, shape=shape)


def _whole(
    m: Match,
    recipe: Hashable,
    function: Callable[..., Array],
    *tensors: Tensor,
    shape: Sequence[int] | None = None,
) -> Tensor:
    derived = weights.whole(recipe, function, *tensors, shape=shape or weights.dims(tensors[0]))
    return m.need(derived, "the weight is too large to rearrange in memory")
