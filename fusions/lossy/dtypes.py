"""The types that a model can be converted to, and the file names that go with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusions.errors import OptionError, unknown


class Dtype(NamedTuple):
    name: str
    suffix: str
    """What Transformers.js expects at the end of the file's stem."""
    bits: int | None = None
    """Of a quantized weight."""
    is_half: bool = False

    @property
    def is_lossy(self) -> bool:
        return self.is_half or self.bits is not None


FP32 = Dtype("fp32", "")
DTYPES = {
    each.name: each
    for each in (
        FP32,
        Dtype("fp16", "_fp16", is_half=True),
        Dtype("q8", "_quantized", 8),
        Dtype("q4", "_q4", 4),
        Dtype("q8f16", "_q8f16", 8, is_half=True),
        Dtype("q4f16", "_q4f16", 4, is_half=True),
    )
}
SUFFIXES = (*(each.suffix for each in DTYPES.values() if each.suffix), "_int8", "_uint8", "_bnb4")


def parse(names: str | Sequence[str]) -> list[Dtype]:
    given = names.split(",") if isinstance(names, str) else names
    for name in (name for name in given if name not in DTYPES):
        raise unknown("dtype", name, DTYPES)
    return [DTYPES[name] for name in dict.fromkeys(given)]


def parse_one(names: str | Sequence[str]) -> Dtype:
    first, *others = parse(names) or [FP32]
    if others:
        raise OptionError("--dtype takes several types only for a folder")
    return first


class Variant(NamedTuple):
    source: Path
    dtype: Dtype


def variants(models: Sequence[Path], dtypes: Sequence[Dtype]) -> dict[Path, Variant]:
    """Say what each model of a converted folder is made from.

    A file that is itself a variant of another is only optimized, unless a new one takes its name.
    """
    if not any(each.is_lossy for each in dtypes):
        return {name: Variant(name, FP32) for name in models}
    found, bases = dict[Path, Variant](), dict[Path, Path]()
    for name in sorted(models, key=lambda each: _base(each) != each):
        if bases.setdefault(base := _base(name), name) == name:
            made = (each for each in dtypes if each.is_lossy or base == name)
            found |= {base.with_stem(base.stem + each.suffix): Variant(name, each) for each in made}
        else:
            found.setdefault(name, Variant(name, FP32))
    return found


def _base(name: Path) -> Path:
    suffix = next((each for each in SUFFIXES if name.stem.endswith(each)), "")
    return name.with_stem(name.stem.removesuffix(suffix) or name.stem)
