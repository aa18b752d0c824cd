"""Scratch files beside the real ones, so that a crash or a full disk leaves the old in place."""

import contextlib
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from fusions.files.neighbours import Neighbours

_SCRATCH = re.compile(r"\.fusions-([0-9a-f]{12})(-\d+)?\.tmp")


def is_scratch(path: Path) -> bool:
    return _SCRATCH.fullmatch(path.name) is not None


class Staging(contextlib.ExitStack):
    """On leaving, it removes its scratch files and the folders that it made for nothing.

    It holds a lock in each folder, by which a later run tells a killed one from a live one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._run, self._serial = uuid.uuid4().hex[:12], itertools.count()
        self._folders: set[Path] = set()

    def write(self, beside: Path, chunks: Iterable[Any]) -> Path:
        """Write a scratch file that can take the place of `beside`."""
        self._enter(beside.parent)
        scratch = beside.with_name(f".fusions-{self._run}-{next(self._serial)}.tmp")
        with scratch.open("xb") as file:
            file.writelines(chunks)
            if beside.exists():  # What it replaces must outlive a power cut.
                file.flush()
                os.fsync(file.fileno())
        if beside.exists():
            shutil.copymode(beside, scratch)
        return scratch

    def _enter(self, folder: Path) -> None:
        if folder in self._folders:
            return
        self._folders.add(folder)
        for each in reversed((folder, *folder.parents)):
            if not each.exists():
                each.mkdir(exist_ok=True)
                self.callback(_remove_if_empty, each)
        self.callback(_sweep, folder)
        self.enter_context(_lock(folder, self._run))


def _lock(folder: Path, run: str) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / f".fusions-{run}.tmp", blocking=False)


def _sweep(folder: Path) -> None:
    """Remove the scratch files of runs that have ended, except any that a model still reads."""
    neighbours = Neighbours()
    for path in sorted(folder.glob(".fusions-*.tmp")):
        if found := _SCRATCH.fullmatch(path.name):
            with contextlib.suppress(OSError), _lock(folder, found[1]):  # A Timeout is one too.
                if found[2] and all(map(is_scratch, neighbours.readers(path))):
                    path.unlink()
                (folder / f".fusions-{found[1]}.tmp").unlink()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
