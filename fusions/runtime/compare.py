"""Decide whether two results are the same."""

from typing import Any

import numpy as np

from fusions.graph import Array

TOLERANCES = {"float16": 2e-2, "bfloat16": 5e-2, "float32": 1e-3, "float64": 1e-8}
"""The relative error that each type may have. Every other type must be equal."""


def relative_error(want: Array, got: Array) -> float:
    """Return the largest difference, as a share of the tensor's largest ordinary magnitude.

    NaNs and infinities must be in the same places. Numbers near the end of the type's range,
    which are masks, are measured against themselves and do not widen the scale for others.
    """
    huge = float(np.finfo(want.dtype).max) / 4 if want.dtype.kind == "f" else 1e37
    want, got = want.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return float("inf")
    want, got = want[finite], got[finite]
    size = np.abs(want)
    scale = np.maximum(size, size[size < huge].max(initial=1e-3))
    return float((np.abs(want - got) / scale).max(initial=0))


def difference(want: Any, got: Any, tolerance: float | None = None) -> tuple[float, str | None]:
    """Return the relative error, and how `got` departs from `want` if that is too much."""
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = (np.array([each[key] for key in want], np.float32) for each in (want, got))
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        found = [difference(a, b, tolerance) for a, b in zip(want, got)]
        return max(found, key=lambda each: (each[1] is not None, each[0]), default=(0.0, None))
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        same = type(want) is type(got) and not isinstance(want, list | dict) and want == got
        return 0.0, None if same else "holds other elements"
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return 0.0, f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.name not in TOLERANCES:
        unequal = np.count_nonzero(want != got)
        return 0.0, f"differs in {unequal} of {want.size} elements" if unequal else None
    error, allowed = relative_error(want, got), tolerance or TOLERANCES[want.dtype.name]
    if error == float("inf"):
        return error, "has NaNs or infinities in other places"
    return (
        error,
        f"has a relative error of {error:.2g}, over {allowed:g}" if error > allowed else None,
    )
