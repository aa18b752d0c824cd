"""Round a matrix to a few bits, in blocks that share a scale. Each row is one output."""

from typing import NamedTuple

import numpy as np

from fusions.graph import Array

_SHRINKS = np.linspace(1.0, 0.76, 7, dtype=np.float32)
"""The shares of a block's largest weight at which the grid may end."""
_DAMPING = 0.01
_STRIDE = 128


class Blocks(NamedTuple):
    codes: Array
    """[outputs, inputs], signed."""
    scales: Array
    """[outputs, blocks]"""

    @classmethod
    def unpacked(cls, packed: Array, scales: Array, bits: int) -> "Blocks":
        codes = packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1)
        return cls(codes.reshape(len(packed), -1).astype(scales.dtype) - 2 ** (bits - 1), scales)

    def values(self) -> Array:
        by_block = self.codes.reshape(*self.scales.shape, -1) * self.scales[..., None]
        return np.asarray(by_block.reshape(self.codes.shape))

    def packed(self, bits: int) -> Array:
        """The kernels take unsigned codes, with the earlier of two in the low half of a byte."""
        codes: Array = (self.codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
        return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


class Feedback(NamedTuple):
    """How the inputs of a matrix vary together, in the form that rounding needs."""

    energy: Array
    """The mean square of each input."""
    order: Array
    """The inputs from the strongest to the weakest, which is how they are rounded."""
    shares: Array
    """[i, j] is how much of the i-th rounding error the j-th weight can make up for."""

    @classmethod
    def of(cls, moments: Array, samples: int) -> "Feedback | None":
        """`moments` is the sum of x x^T. The fewer its samples, the less its correlations count."""
        energy = np.diag(moments).astype(np.float64)
        if not (np.isfinite(moments).all() and energy.any()):
            return None
        order = np.argsort(-energy, kind="stable")
        kept = samples / (samples + len(energy) / 4)
        backwards = moments[np.ix_(order[::-1], order[::-1])].astype(np.float64) * kept
        energy += _DAMPING * np.median(energy[energy > 0])
        np.fill_diagonal(backwards, energy[order[::-1]] * (1 + _DAMPING))
        upper = np.linalg.cholesky(backwards)[::-1, ::-1]
        shares = (upper / np.diag(upper)).astype(np.float32)
        return cls((energy / energy.max()).astype(np.float32), order, shares)


def rounded(matrix: Array, bits: int, block: int, feedback: Feedback | None, half: bool) -> Blocks:
    """With `half`, the scales are numbers that fp16 holds exactly."""
    matrix = matrix.astype(np.float32, copy=False)
    by_block = matrix.reshape(len(matrix), -1, block)
    extremes = np.take_along_axis(by_block, np.abs(by_block).argmax(-1)[..., None], -1)
    scales = extremes / -(2 ** (bits - 1))  # The grid is one step longer on its negative side.
    if feedback is None:
        scales = _storable(scales, half)
        return Blocks(_codes(by_block / scales, bits).reshape(matrix.shape), scales[..., 0])
    if bits < 8:
        scales = _best_scales(by_block, scales, feedback.energy.reshape(-1, block), bits)
    scales = _storable(scales, half)[..., 0]
    return Blocks(_with_feedback(matrix, scales, bits, feedback), scales)


def _codes(steps: Array, bits: int) -> Array:
    return np.asarray(np.rint(steps).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def _storable(scales: Array, half: bool) -> Array:
    """No scale is so small that a GPU may take it for 0."""
    dtype = np.float16 if half else np.float32
    sizes = np.maximum(np.abs(scales), np.finfo(dtype).tiny).astype(dtype)
    return np.asarray(np.copysign(sizes.astype(np.float32), scales))


def _best_scales(by_block: Array, scales: Array, energy: Array, bits: int) -> Array:
    """Try finer grids, which clip the largest weight, and keep the one that costs least."""
    steps, costs = by_block / _storable(scales, False), []
    for shrink in _SHRINKS:
        errors = _codes(steps / shrink, bits) * shrink - steps
        costs.append(np.einsum("obi,obi,bi->ob", errors, errors, energy))
    return np.asarray(scales * _SHRINKS[np.argmin(costs, 0)][..., None])


def _with_feedback(matrix: Array, scales: Array, bits: int, feedback: Feedback) -> Array:
    """Round input by input, each time making up for the errors so far, as GPTQ does."""
    _, order, shares = feedback
    exact, steps = matrix.T[order], np.ascontiguousarray(scales.T)
    blocks = order // (len(order) // len(steps))
    codes, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(order), _STRIDE):
        span = slice(start, start + _STRIDE)
        wanted = exact[span] + shares[:start, span].T @ errors[:start]
        for at, row in enumerate(wanted, start):
            step = steps[blocks[at]]
            codes[at] = _codes((row + shares[start:at, at] @ errors[start:at]) / step, bits)
            errors[at] = exact[at] - codes[at] * step
    return codes[np.argsort(order)].T
