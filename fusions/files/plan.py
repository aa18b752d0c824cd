"""All that one run writes: checked first, then written aside, and only then put in place."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from fusions.errors import WriteError
from fusions.files import writer
from fusions.files.entries import chain, entry
from fusions.files.neighbours import Neighbours
from fusions.files.staging import Staging
from fusions.files.storage import storage
from fusions.weights import BLOCK_BYTES, Source


class Written(NamedTuple):
    """Where the weights of one model went."""

    data: Path | None
    usual_data: Path
    """The name that the data file has unless another model needs it."""


@dataclasses.dataclass
class _Model:
    model: ir.Model
    path: Path
    encoding: writer.Encoding
    data: Path | None = None

    @property
    def usual_data(self) -> Path:
        return self.path.with_name(self.path.name + storage(self.model).suffix)

    @property
    def in_place(self) -> bool:
        return entry(self.path) in storage(self.model).names


def check_model_name(path: Path) -> None:
    if path.suffix.lower() == ".ort":
        raise WriteError(f"cannot write {path}: the runtime would expect the ORT format; use .onnx")


class Plan:
    """No write changes what another model computes, or replaces an input other than its source."""

    def __init__(self, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are the files that the run reads, other than its models and what it copies."""
        self._inputs = {name for path in inputs for name in chain(path)}
        self._models: list[_Model] = []
        self._files: list[tuple[Path, Path | bytes]] = []
        self._neighbours = Neighbours()

    def model(self, model: ir.Model, path: Path, *, external_data: bool = False) -> None:
        """Weights go to a file beside it if they came from one, if asked, or if 2 GB forces it."""
        check_model_name(path)
        origin = storage(model).names[:1]
        # A linked folder shows one model under two paths.
        if not any(
            (entry(each.path), storage(each.model).names[:1]) == (entry(path), origin)
            for each in self._models
        ):
            self._models.append(_Model(model, path, writer.encode(model, path, external_data)))

    def spare(self, path: Path) -> None:
        """Refuse to replace a file."""
        self._inputs.update(chain(path))

    def has_data(self, path: Path) -> bool:
        """Return whether the model that goes to a path gets a data file."""
        return any(
            each.encoding.is_external for each in self._models if entry(each.path) == entry(path)
        )

    def copy(self, source: Path, path: Path) -> None:
        if entry(source) != entry(path):
            self._files.append((path, source))
        self.spare(source)

    def text(self, path: Path, text: str) -> None:
        self.content(path, text.encode())

    def content(self, path: Path, content: bytes) -> None:
        self._files.append((path, content))

    def write(self) -> dict[Path, Written]:
        """Write everything, or raise `WriteError` with every file as it was."""
        self._check_names()
        self._name_data_files()
        path, renames = Path(), list[tuple[Path, Path]]()
        try:
            with Staging() as staging:
                for each in self._models:
                    path = each.path
                    renames += _staged(each, staging)
                for path, content in self._files:
                    chunks = _chunks(content) if isinstance(content, Path) else [content]
                    renames.append((staging.write(entry(path), chunks), entry(path)))
                for scratch, path in renames:
                    scratch.replace(path)
        except OSError as error:
            raise WriteError(f"cannot write {path}: {error.strerror}") from error
        for each in self._models:
            if each.in_place:
                each.encoding.read_from(Source.at(each.data or each.path))
                storage(each.model).data_names = {entry(each.data)} if each.data else set()
        return {each.path: Written(each.data, each.usual_data) for each in self._models}

    def _check_names(self) -> None:
        claims = [(each.path, each) for each in self._models]
        seen: set[Path] = set()
        for path, model in (*claims, *((path, None) for path, _ in self._files)):
            twice = entry(path) in seen
            if obstacle := "it would be written twice" if twice else self._obstacle(path, model):
                raise WriteError(f"cannot write {path}: {obstacle}")
            seen.add(entry(path))

    def _obstacle(self, path: Path, model: _Model | None) -> str | None:
        name, in_place = entry(path), model is not None and model.in_place
        if path.exists() and not path.is_file():
            return "it is not a regular file"
        if any(name in storage(each.model).data_names for each in self._models):
            return "that would overwrite the input's data file"
        sources = (storage(each.model).names for each in self._models)
        if name in self._inputs or (not in_place and any(name in each for each in sources)):
            return "it is an input of this run"
        is_model = self._neighbours.locations(path) is not None
        if path.exists() and not is_model and (readers := self._surviving_readers(name)):
            return f"it holds the weights of {readers[0]}"
        for link in self._neighbours.aliases(name) if is_model else ():
            # A link to an optimized model computes the same, if it still finds the weights.
            unharmed = model and in_place and not model.encoding.is_external
            if not unharmed and link not in self._replaced():
                return f"{link} is a link to it, and would change too"
        return None

    def _replaced(self) -> set[Path]:
        paths = (*(each.path for each in self._models), *(path for path, _ in self._files))
        return set(map(entry, paths))

    def _surviving_readers(self, name: Path) -> list[Path]:
        replaced = self._replaced()
        return [model for model in self._neighbours.readers(name) if model not in replaced]

    def _name_data_files(self) -> None:
        """Give each data file its usual name or, if something needs that, the next free one."""
        taken = self._replaced() | self._inputs
        for each in self._models:
            if not each.encoding.is_external:
                continue
            others = (other for other in self._models if other is not each or not each.in_place)
            needed = {name for other in others for name in storage(other.model).data_names}
            for candidate in _data_names(each):
                if entry(candidate) not in taken | needed and self._is_free(candidate, each):
                    each.data = candidate
                    taken.add(entry(candidate))
                    break

    def _is_free(self, path: Path, model: _Model) -> bool:
        """A model that is about to be replaced may not lose its weights first, either."""
        if (path.exists() and not path.is_file()) or self._neighbours.locations(path) is not None:
            return False
        return set(self._neighbours.readers(entry(path))) <= {entry(model.path)}


def _data_names(model: _Model) -> Iterator[Path]:
    yield model.usual_data
    for number in itertools.count(1):
        yield model.path.with_name(f"{model.path.name}.{number}.data")


def _staged(model: _Model, staging: Staging) -> list[tuple[Path, Path]]:
    """Return renames between any two of which the model's name holds a whole model.

    Two files cannot be renamed at once. Where an old data file is in the way, the new model
    first refers to a spare copy of the new data, and only then does the old data go.
    """
    path, encoding = entry(model.path), model.encoding
    if model.in_place:
        encoding.hold_small_tensors()
    if model.data is None:
        return [(staging.write(path, encoding.chunks()), path)]
    data = entry(model.data)
    weights = staging.write(data, encoding.chunks())
    renames = [(weights, data), (staging.write(path, [encoding.referring_to(data)]), path)]
    if path.exists() and os.path.lexists(data):
        spare = staging.write(data, _chunks(weights))
        renames.insert(0, (staging.write(path, [encoding.referring_to(spare)]), path))
    return renames


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, BLOCK_BYTES), b"")


def save(model: ir.Model, path: str | os.PathLike[str], *, external_data: bool = False) -> Written:
    """Write one model. `path` may be the file that it was read from."""
    plan = Plan()
    plan.model(model, Path(path), external_data=external_data)
    return plan.write()[Path(path)]
