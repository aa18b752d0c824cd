"""A graph is millions of objects, and nearly all live on. Walking them takes a third of a run."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_PATIENT = 200_000, 50, 1000

_lock = threading.Lock()
_usual: list[tuple[int, int, int]] = []


@contextlib.contextmanager
def patient_collector() -> Iterator[None]:
    """Collect garbage less often, until the last thread that asked for that is done."""
    with _lock:
        _usual.append(gc.get_threshold())
        gc.set_threshold(*_PATIENT)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_usual.pop())
