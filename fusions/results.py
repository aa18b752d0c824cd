"""What `optimize` returns, and how that is saved."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from fusions import interop
from fusions.files.folder import contents
from fusions.files.plan import Plan
from fusions.files.storage import storage
from fusions.interop import PathLike
from fusions.lossy.dtypes import DTYPES
from fusions.report.data import Report

_CONFIG = Path("config.json")


@dataclasses.dataclass(frozen=True)
class Result[M]:
    model: M
    """Of the kind that was given; an onnx-ir model for a path."""
    report: Report

    def save(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write the model atomically. `path` may be the file that it was read from."""
        plan = Plan()
        self.add_to(plan, Path(path), external_data=external_data)
        plan.write()

    def add_to(self, plan: Plan, path: Path, *, external_data: bool) -> None:
        own = self.model if isinstance(self.model, ir.Model) else interop.to_ir(self.model)
        plan.model(own, path, external_data=external_data)


@dataclasses.dataclass(frozen=True)
class FolderResult:
    folder: Path
    results: Mapping[Path, Result[ir.Model]]
    """By each model's path within the folder."""
    superseded: Sequence[Path] = ()
    """The folder's models whose names went to new variants. They are never overwritten."""

    def save(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write every model, and copy the folder's other files. `path` may be the folder itself."""
        plan = Plan()
        self.add_to(plan, Path(path), external_data=external_data)
        plan.write()

    def add_to(self, plan: Plan, path: Path, *, external_data: bool) -> None:
        others = contents(self.folder, path).others
        for name in self.superseded:
            plan.spare(self.folder / name)
        for name, result in self.results.items():
            if _CONFIG in others:
                storage(
                    result.model
                ).suffix = "_data"  # The only one that Transformers.js asks for.
            result.add_to(plan, path / name, external_data=external_data)
        chunks = {name.name: int(plan.has_data(path / name)) for name in self.results}
        made = (each.report.conversion for each in self.results.values())
        halved = {each.dtype: "float16" for each in made if each and DTYPES[each.dtype].is_half}
        config = _telling_of(chunks, halved, self.folder / _CONFIG) if _CONFIG in others else None
        for name in others:
            if name == _CONFIG and config is not None:
                plan.text(path / name, config)
            else:
                plan.copy(self.folder / name, path / name)


def _telling_of(chunks: dict[str, int], halved: dict[str, str], config: Path) -> str | None:
    """Transformers.js learns from its configuration which models have data files, and which take
    their caches in fp16. Return None if that need not change."""
    try:
        content = json.loads(config.read_bytes())
        own = content.setdefault("transformers.js_config", {})
        before = own.copy()
    except (ValueError, AttributeError):
        return None  # It is not theirs.
    # Releases before 3.4 know only true and false, and take no number for one.
    files = {name: bool(count) for name, count in chunks.items()}
    for key, entries in ((_CHUNKS, files), ("kv_cache_dtype", halved)):
        if any(entries.values()) or (key == _CHUNKS and own.get(key)):
            own[key] = (own[key] if isinstance(own.get(key), dict) else {}) | entries
    return None if own == before else json.dumps(content, indent=2, ensure_ascii=False) + "\n"


_CHUNKS = "use_external_data_format"
