"""An export folder: its models, and the files that go with them."""

from collections import Counter
from pathlib import Path

from fusions.errors import ModelError, WriteError
from fusions.files import atomic
from fusions.files.reader import load
from fusions.files.storage import storage


def contents(folder: Path, destination: Path) -> tuple[list[Path], list[Path]]:
    """Return the models in a folder and the files to copy, relative to it.

    Hidden folders, the models' own data files and a destination inside the folder are left out.
    """
    in_place = destination.resolve() == folder.resolve()
    nested = folder.resolve() in destination.resolve().parents
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parent.parts)
        and not (nested and path.parent.resolve().is_relative_to(destination.resolve()))
    ]
    models = [path for path in paths if path.suffix == ".onnx"]
    if not models:
        raise ModelError(f"there is no .onnx file in {folder}")
    data = Counter(file for model in models for file in storage(load(model)).data_files)
    if in_place and (shared := [file for file, count in data.items() if count > 1]):
        raise WriteError(f"several models share {shared[0]}; write them to another folder")
    others = [] if in_place else [p for p in paths if p not in models and p.resolve() not in data]
    return [p.relative_to(folder) for p in models], [p.relative_to(folder) for p in others]


def copy(source: Path, destination: Path) -> None:
    with atomic.replacing(destination) as file:
        atomic.append(source, file)
