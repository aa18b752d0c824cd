"""What a model remembers about the files that it came from."""

import copy
import dataclasses
import re
from pathlib import Path

import onnx_ir as ir

DATA_SUFFIX = re.compile(r"(_data|\.data)(_\d+)?$")
"""How loaders name a model's data file, and its further chunks."""

_KEY = "fusions.storage"


@dataclasses.dataclass
class Storage:
    names: list[Path] = dataclasses.field(default_factory=list)
    """The names through which the model's file was read."""
    data_names: set[Path] = dataclasses.field(default_factory=set)
    """The names through which its weights are read, if they are in other files."""
    suffix: str = "_data"
    """What a data file's name adds to the model's. Loaders on the web look for the same one."""


def storage(model: ir.Model) -> Storage:
    found: Storage = model.meta.setdefault(_KEY, Storage())
    return found


def inherit_storage(model: ir.Model, original: ir.Model) -> None:
    model.meta[_KEY] = copy.deepcopy(original.meta.get(_KEY, Storage()))
