"""Inputs on which to calibrate and to measure. A language model writes its own."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.conventions import IDS, LOGITS, MASK, POSITIONS, caches
from fusions.graph import Array, attribute
from fusions.lossy import statistics
from fusions.runtime.feeds import UNUSUAL, USUAL, Sizes, make_feed
from fusions.runtime.runner import Feed, Setup

TOKENS = 128

_STARTS = 4096
"""A text begins with one of the first tokens of the vocabulary, where the common ones are."""
_MADE_UP = (Sizes(2, 64, 0, padded=False), Sizes(2, 64, 8), Sizes(2, 1, 40))


class Writer(NamedTuple):
    """A language model that needs nothing but tokens and its cache."""

    start: Feed
    """The inputs for one token on an empty cache."""
    carried: dict[str, str]
    """The output that each cache input takes in the next step."""

    @classmethod
    def of(cls, model: ir.Model) -> "Writer | None":
        inputs, outputs = ([v.name for v in s] for s in (model.graph.inputs, model.graph.outputs))
        pasts, presents = ([n for n in caches(model) if n in side] for side in (inputs, outputs))
        fits = pasts and len(pasts) == len(presents) and IDS in inputs and LOGITS in outputs
        if not fits or set(inputs) - {IDS, MASK, POSITIONS, *pasts}:
            return None
        ids = model.graph.inputs[inputs.index(IDS)].shape
        if ids is None or len(ids) != 2 or any(isinstance(length, int) for length in ids):
            return None
        return cls(make_feed(model, Sizes()), dict(zip(pasts, presents)))

    def feed(self, ids: Array, past: int = 0) -> Feed:
        """The caches are empty."""
        batch, count = ids.shape
        positions = np.broadcast_to(np.arange(past, past + count), ids.shape)
        given = {IDS: ids, MASK: np.ones((batch, past + count)), POSITIONS: positions}
        return {
            name: given[name].astype(like.dtype) if name in given else like.repeat(batch, 0)
            for name, like in self.start.items()
        }


def write(path: Path, setup: Setup, writer: Writer, count: int, seed: int) -> Array:
    """Sample `count` texts. For a `Child` to call."""
    session, rng = statistics.session(path, setup), np.random.default_rng(seed)
    wanted = [LOGITS, *writer.carried.values()]
    vocabulary = session.run([LOGITS], writer.feed(np.zeros((1, 1))))[0].shape[-1]
    texts, past = rng.integers(0, min(vocabulary, _STARTS), (count, 1)), dict[str, Array]()
    for step in range(TOKENS - 1):
        logits, *presents = session.run(wanted, writer.feed(texts[:, -1:], step) | past)
        past, scores = dict(zip(writer.carried, presents)), logits[:, -1].astype(np.float32)
        totals = np.exp(scores - scores.max(-1, keepdims=True)).cumsum(-1)
        drawn = (totals < rng.random((count, 1)) * totals[:, -1:]).sum(-1, keepdims=True)
        texts = np.hstack([texts, drawn])
    return texts


def sizes(model: ir.Model) -> Iterator[Sequence[Sizes]]:
    """Yield sets of sizes, of which the later are for models that take none of the earlier."""
    for pixels in (64, 224, *_sides_of_patch_grids(model)):
        yield [dataclasses.replace(each, pixels=pixels) for each in _MADE_UP]
    yield from (USUAL, UNUSUAL)


def _sides_of_patch_grids(model: ir.Model) -> list[int]:
    """A table with a position for each patch, and perhaps one more, fixes the size of the image."""
    first = next((node for node in model.graph if node.op_type == "Conv"), None)
    stride = attribute(first, "strides", [0])[0] if first else 0
    tables = (tuple(value.shape or ()) for value in model.graph.initializers.values())
    counts = {shape[-2] for shape in tables if len(shape) > 1 and isinstance(shape[-2], int)}
    grids = {math.isqrt(count) for count in counts if count - math.isqrt(count) ** 2 < 2}
    return sorted(stride * grid for grid in grids if stride and grid > 1)
