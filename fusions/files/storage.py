"""What a model remembers about the files that it came from."""

import copy
import dataclasses
from pathlib import Path

import onnx_ir as ir

_KEY = "fusions.storage"


@dataclasses.dataclass
class Storage:
    model: Path | None = None
    data_files: set[Path] = dataclasses.field(default_factory=set)
    suffix: str = ".data"
    """What a data file's name adds to the model's. Loaders on the web look for the same one."""


def storage(model: ir.Model) -> Storage:
    found: Storage = model.meta.setdefault(_KEY, Storage())
    return found


def inherit_storage(model: ir.Model, original: ir.Model) -> None:
    model.meta[_KEY] = copy.deepcopy(original.meta.get(_KEY, Storage()))
