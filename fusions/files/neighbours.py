"""The models that lie near a file, and may depend on it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from fusions.files import entries
from fusions.files.reader import data_locations

_LINK_DEPTH = 3
"""Levels of subfolders that are searched for links to a file that is about to be replaced."""


class Neighbours:
    """Answers from the folders as they are before any write."""

    def __init__(self) -> None:
        self.locations = functools.cache(data_locations)
        self._listing = functools.cache(_listing)

    def data_of(self, model: Path) -> set[Path]:
        """Return every name through which a model's weights are read."""
        folders = {model.parent, Path(os.path.realpath(model)).parent}
        paths = (folder / each for folder in folders for each in self.locations(model) or ())
        return {name for path in paths for name in entries.chain(path)}

    def readers(self, name: Path) -> list[Path]:
        """Return the models whose weights are read through a name, whether it exists or not."""
        return [model for model in self._models_near(name) if name in self.data_of(model)]

    def aliases(self, name: Path) -> list[Path]:
        """Return the links that lead to a model through this name."""
        links = (path for path in self._links_near(name) if name in entries.chain(path)[1:])
        return [link for link in links if self.locations(link) is not None]

    def _models_near(self, name: Path) -> Iterator[Path]:
        """A model's data lies in its folder or below, so look in the folders above the name."""
        folders = name.parents if os.path.lexists(name) else [name.parent]
        near = [path for folder in folders for path in self._listing(folder, 0)]
        linked = (
            path
            for folder in dict.fromkeys(link.parent for link in self._links_near(name))
            for path in self._listing(folder, 0)
        )
        for path in dict.fromkeys((*near, *linked)):
            if self.locations(path):
                yield entries.entry(path)

    def _links_near(self, name: Path) -> Iterator[Path]:
        if os.path.lexists(name):
            for path in self._listing(name.parent, _LINK_DEPTH):
                if path.is_symlink() and name in entries.chain(path):
                    yield entries.entry(path)


def _listing(folder: Path, depth: int) -> list[Path]:
    found: list[Path] = []
    with contextlib.suppress(OSError):  # It may not exist yet, or be somebody else's.
        found += entries.files_under(folder, 0)
        for each in folder.iterdir() if depth else ():
            if each.is_dir() and not each.is_symlink() and not each.name.startswith("."):
                found += _listing(each, depth - 1)
    return found
