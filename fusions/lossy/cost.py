"""How far a converted model's outputs are from its original's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusions.graph import Array
from fusions.report.data import Cost
from fusions.runtime.runner import Feed


def cost_of(name: str, wanted: Sequence[Array], got: Sequence[Array]) -> Cost:
    """Compare one output over several runs, wherever the original is finite."""
    if "logits" in name and all(each.ndim > 1 and each.shape[-1] > 1 for each in wanted):
        rows = [_divergences(*pair) for pair in zip(wanted, got)]
        divergence, agreement = (float(np.concatenate(each).mean()) for each in zip(*rows))
        return Cost(name, kl=max(divergence, 0.0), top_token=agreement)
    sums = np.zeros(4)
    for want, have in zip(wanted, got):
        a, b = (each[np.isfinite(want)].astype(np.float64) for each in (want, have))
        sums += a @ a, b @ b, a @ b, (a - b) @ (a - b)
    with np.errstate(all="ignore"):
        cosine, relative = sums[2] / np.sqrt(sums[0] * sums[1]), np.sqrt(sums[3] / sums[0])
    return Cost(name, cosine=float(cosine), relative=float(relative)) if sums[3] else _same(name)


def _same(name: str) -> Cost:
    return Cost(name, cosine=1.0, relative=0.0)


def _divergences(want: Array, have: Array) -> tuple[Array, Array]:
    want, have = (each.reshape(-1, each.shape[-1]).astype(np.float32) for each in (want, have))
    sound = np.isfinite(want.max(-1))
    p, q = _log_softmax(want[sound]), _log_softmax(have[sound])
    with np.errstate(invalid="ignore"):
        terms = np.where(np.isfinite(p), np.exp(p) * (p - q), 0)
    return terms.sum(-1, np.float64), p.argmax(-1) == q.argmax(-1)


def _log_softmax(scores: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = scores - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def is_measurable(want: Any, have: Any) -> bool:
    """Outputs whose size depends on their values may differ in it."""
    is_numbers = isinstance(want, np.ndarray) and want.dtype.kind in "fiub"
    return is_numbers and want.shape == have.shape and bool(np.isfinite(want).any())


def loss(wanted: Feed, got: Feed) -> float:
    """Return one number to which independent errors add up."""
    names = (name for name in wanted if is_measurable(wanted[name], got[name]))
    costs = (cost_of(name, [wanted[name]], [got[name]]) for name in names)
    return sum(each.error if each.kl is not None else each.error**2 for each in costs)
