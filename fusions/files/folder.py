"""An export folder: its models, and the files that go with them."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from fusions.errors import ModelError
from fusions.files.entries import entry, files_under
from fusions.files.neighbours import Neighbours
from fusions.files.staging import is_scratch
from fusions.files.storage import DATA_SUFFIX


class Contents(NamedTuple):
    """Paths relative to the folder."""

    models: list[Path]
    others: list[Path]
    """What a copy of the folder needs besides the models and their own data files."""


def contents(folder: Path, destination: Path | None = None) -> Contents:
    """List a folder, without its hidden subfolders and without a destination inside it."""
    try:
        paths = [path for path in files_under(folder, math.inf) if not is_scratch(path)]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
    if destination is not None and not folder.resolve().is_relative_to(destination.resolve()):
        paths = [path for path in paths if not entry(path).is_relative_to(destination.resolve())]
    models = [path for path in paths if path.suffix.lower() == ".onnx"]
    if not models:
        raise ModelError(f"there is no .onnx file in {folder}")
    others = [path for path in paths if path not in models and path.is_file()]
    neighbours = Neighbours()
    data = {name for model in models for name in neighbours.data_of(model)}
    # A backup is copied as it is, and must find its weights.
    kept = {name for other in others for name in neighbours.data_of(other)}
    others = [
        path
        for path in others
        if entry(path) in kept or not (entry(path) in data or _is_leftover(path, models))
    ]
    return Contents(*([path.relative_to(folder) for path in each] for each in (models, others)))


def counterparts(first: Path, *others: Path) -> dict[Path, tuple[Path, ...]]:
    """Return each model of a folder, with those of the same name in other folders."""
    names = contents(first, others[0] if others else None).models
    return {name: tuple(folder / name for folder in (first, *others)) for name in names}


def _is_leftover(path: Path, models: list[Path]) -> bool:
    """Recognize a data file by a model's name that the model does not read."""
    found = DATA_SUFFIX.search(os.fspath(path))
    return found is not None and Path(found.string[: found.start()]) in models
