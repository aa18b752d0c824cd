"""What calibration learns by running a model. These functions are for a `Child` to call."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusions.graph import Array
from fusions.installed import onnxruntime
from fusions.lossy.cost import loss
from fusions.runtime.runner import Feed, Setup
from fusions.runtime.session import open_session, session_options


@functools.lru_cache(maxsize=1)
def session(path: Path, setup: Setup) -> Any:
    """It holds the weights once: as they are mapped from their file."""
    options = session_options(setup)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # In this order a tensor is measured, and freed, soon after it is made.
    options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    return open_session(path, setup, options)


def observe(
    path: Path, setup: Setup, feed: Feed, peaks: Sequence[str], sums: Mapping[str, Path]
) -> tuple[list[float | None], list[int]]:
    """Return the largest magnitude in each of `peaks`, and the number of rows in each of `sums`.

    A branch that is not taken has no magnitudes. Each row x adds x x^T to its file.
    """
    outputs = session(path, setup).run([*peaks, *sums] or None, feed)
    counts = []
    for content, file in zip(outputs[len(peaks) :], sums.values()):
        counts.append(content.size and content.size // content.shape[-1])
        if content.size:
            rows = content.reshape(counts[-1], -1)
            np.save(file, rows.T @ rows + (np.load(file) if file.exists() else 0))
    return [max(float(each), 0) if each.size else None for each in outputs[: len(peaks)]], counts


def outputs_of(path: Path, setup: Setup, feed: Feed, names: Sequence[str]) -> Feed:
    return dict(zip(names, session(path, setup).run(names, feed)))


_wanted: list[Feed] = []


def remember(path: Path, setup: Setup, feeds: Sequence[Feed], names: Sequence[str]) -> None:
    _wanted[:] = [outputs_of(path, setup, feed, names) for feed in feeds]


def harm(path: Path, setup: Setup, feeds: Sequence[Feed], changed: Mapping[str, Array]) -> float:
    """Return how far the outputs move from the remembered ones when some weights are changed."""
    return sum(
        loss(wanted, outputs_of(path, setup, {**feed, **changed}, list(wanted)))
        for feed, wanted in zip(feeds, _wanted)
    ) / len(feeds)
