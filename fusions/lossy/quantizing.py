"""Store matrices in a few bits each."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from fusions import weights
from fusions.graph import Array, Type
from fusions.lossy import matrices
from fusions.lossy.matrices import Matrix, Quantized
from fusions.lossy.rounding import Blocks, Feedback, rounded
from fusions.rewrite import Editor

_ALLOWANCE = 0.05
"""By how much the matrices that keep 8 bits may add to the size of all at 4."""
_WORTH = 2
"""How many times the average harm for each byte a matrix must do to get them."""


@dataclasses.dataclass(frozen=True)
class Rounded:
    stored: Quantized
    error: float
    """Relative to the weights."""

    def values(self) -> Array:
        bits, codes, scales, _ = self.stored
        packed = codes.numpy().reshape(weights.dims(codes)[0], -1)
        return Blocks.unpacked(packed, scales.numpy(), bits).values()


def round_matrix(
    matrix: Matrix, bits: int, feedback: Feedback | None, half: bool, spool: weights.Spool
) -> Rounded:
    codes, scales, sums = [], [], np.zeros(2)
    dtype = matrix.tensor.dtype
    for chunk in (each.astype(np.float32, copy=False) for each in matrix.chunks()):
        blocks = rounded(chunk, bits, matrix.block, feedback, half or dtype == Type.FLOAT16)
        codes.append(spool.add(blocks.packed(bits).reshape(*blocks.scales.shape, -1)))
        scales.append(spool.add(blocks.scales.astype(dtype.numpy())))
        sums += [np.vdot(each, each) for each in (blocks.values() - chunk, chunk)]
    error = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
    return Rounded(Quantized(bits, weights.stacked(codes), weights.stacked(scales)), error)


def most_sensitive(harms: Mapping[Matrix, float], total: int) -> list[Matrix]:
    """Choose the matrices whose second 4 bits buy the most. `total` counts all weights."""
    room, chosen = _ALLOWANCE * total * (4 + 16 / matrices.BLOCK) / 4, []
    average = sum(harms.values()) / max(total, 1)
    for matrix in sorted(harms, key=lambda each: -harms[each] / each.tensor.size):
        if harms[matrix] / matrix.tensor.size > _WORTH * average and matrix.tensor.size <= room:
            room -= matrix.tensor.size
            chosen.append(matrix)
    return chosen


def fits(editor: Editor, matrix: Matrix, bits: int) -> bool:
    """Return whether the target has a kernel for every reader, before any time goes to rounding."""
    outputs, inputs = weights.dims(matrix.tensor)
    shape = outputs, inputs // matrix.block
    codes = _zeros(Type.UINT8, *shape, matrix.block * bits // 8)
    blank = Quantized(bits, codes, _zeros(matrix.tensor.dtype, *shape))
    read = partial(matrices.read, quantized=blank)
    return all(editor.would_apply(node, read, explain=True) for node in matrix.readers)


def _zeros(dtype: Type, *shape: int) -> weights.Tensor:
    return weights.Streamed(dtype, shape, lambda a, b: np.zeros((b - a, *shape[1:]), dtype.numpy()))


def store(editor: Editor, matrix: Matrix, stored: Quantized) -> None:
    for node in matrix.readers:
        editor.apply(node, partial(matrices.read, quantized=stored))
