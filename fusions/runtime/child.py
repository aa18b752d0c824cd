"""Call functions in a child process."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Self

from fusions.errors import FusionsError, RunError

_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Child:
    """A worker process that is started on first use, and again after it has crashed."""

    def __init__(self, packages: Path | None = None) -> None:
        """It finds what is in the folder `packages` before anything that is installed."""
        self._path = [*([str(packages)] if packages else []), *sys.path]
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115

    def __call__[**P, R](self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a module-level function. Whatever goes wrong there is a `RunError` here."""
        if self._process is None:
            command = [sys.executable, "-c", _SERVE, *self._path]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log)
        assert self._process.stdin is not None and self._process.stdout is not None
        self._log.truncate(0)
        try:
            pickle.dump((function, args, kwargs), self._process.stdin)
            self._process.stdin.flush()
            outcome: R = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self.stop()
            last = self.log().strip().rpartition("\n")[2]
            raise RunError(f"ONNX Runtime crashed (status {status}) {last}".strip()) from None
        if isinstance(outcome, FusionsError):
            raise outcome
        return outcome

    def log(self) -> str:
        """Return what the last call printed."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()
        self._log.close()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*args, **kwargs)
        except FusionsError as error:
            outcome = error
        except Exception as error:  # The runtime's errors share no narrower base.
            outcome = RunError.caused_by(error)
        pickle.dump(outcome, replies)
        replies.flush()
