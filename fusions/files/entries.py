"""Names in folders, and the files that they lead to.

A write renames a new file onto a name. That changes whatever is read through this name, by way
of a link too, and nothing else.
"""

import os
from collections.abc import Iterator
from pathlib import Path

_LONGEST_CHAIN = 40


def entry(path: Path) -> Path:
    """Return the one spelling of the name that a write to `path` would replace."""
    folder = Path(os.path.realpath(path.parent))
    if os.path.lexists(folder / path.name):  # The file system may ignore case.
        names = [each.name for each in folder.iterdir()]
        if path.name not in names:
            alike = (name for name in names if name.casefold() == path.name.casefold())
            return folder / next(alike, path.name)
    return folder / path.name


def chain(path: Path) -> list[Path]:
    """Return the names through which `path` is read: its own, and those that its links name."""
    found = [entry(path)]
    while found[-1].is_symlink() and len(found) < _LONGEST_CHAIN:
        found.append(entry(found[-1].parent / found[-1].readlink()))
    return found


def files_under(folder: Path, depth: float, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files in a folder and in `depth` levels of its visible subfolders, linked too."""
    if folder.resolve() in _above:
        return
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif depth and not path.name.startswith("."):
            yield from files_under(path, depth - 1, (*_above, folder.resolve()))
