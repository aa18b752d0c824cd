"""Decide whether two results are the same."""

from typing import Any

import numpy as np

from fusions.graph import Array

TOLERANCES = {"float16": 2e-2, "bfloat16": 5e-2, "float32": 1e-3, "float64": 1e-8}
"""The relative error that each type may have. Every other type must be equal."""

_GAP, _FEW = 100, 0.05
_LEAK = 1e-3
"""The share of a large element that its rounding may seem to add to a small one."""


def relative_error(want: Array, got: Array) -> float:
    """Return the largest difference, as a share of its element or of a typical one if that is more.

    NaNs and infinities must be in the same places.
    """
    want, got = want.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return float("inf")
    size, gap = np.abs(want[finite]), np.abs(want[finite] - got[finite])
    if not gap.any():
        return 0.0
    floor = max(_typical(size), _LEAK * size[gap > 0].max()) or gap.max()
    return float((gap / np.maximum(size, floor)).max())


def _typical(size: Array) -> float:
    """Return a magnitude that few elements exceed, other than masks and outliers far above."""
    ranked = np.sort(size[size > 0][:: 1 + size.size // 1_000_003])
    jumps = np.flatnonzero(ranked[1:] / _GAP > ranked[:-1]) + 1
    below = ranked[: min(jumps[jumps >= _FEW * len(ranked)], default=len(ranked))]
    return float(np.quantile(below, 1 - _FEW, method="lower")) if len(below) else 0.0


def difference(want: Any, got: Any, tolerance: float | None = None) -> tuple[float, str | None]:
    """Return the relative error, and how `got` departs from `want` if that is too much."""
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = (np.array([each[key] for key in want], np.float32) for each in (want, got))
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        found = [difference(a, b, tolerance) for a, b in zip(want, got)]
        return max(found, key=lambda each: (each[1] is not None, each[0]), default=(0.0, None))
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        same = type(want) is type(got) and not isinstance(want, list | dict) and want == got
        return _unless(same, "holds other elements")
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return _unless(
            False, f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        )
    if want.dtype.name not in TOLERANCES:
        unequal = np.count_nonzero(want != got)
        return _unless(not unequal, f"differs in {unequal} of {want.size} elements")
    error = relative_error(want, got)
    allowed = TOLERANCES[want.dtype.name] if tolerance is None else tolerance
    if error == float("inf"):
        return error, "has NaNs or infinities in other places"
    return (
        error,
        f"has a relative error of {error:.2g}, over {allowed:g}" if error > allowed else None,
    )


def says_something(content: Any) -> bool:
    """Return whether a result holds any number, or string, that could have come out otherwise."""
    if isinstance(content, dict | list):
        return any(map(says_something, content.values() if isinstance(content, dict) else content))
    if isinstance(content, np.ndarray) and content.dtype.name in TOLERANCES:
        return bool(np.isfinite(content).any())
    return content is not None and np.size(content) > 0


def _unless(same: object, fault: str) -> tuple[float, str | None]:
    return (0.0, None) if same else (float("inf"), fault)
