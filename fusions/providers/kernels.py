"""Kernel tables: which operators, versions and types a provider has registered."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fusions.errors import ModelError

FORMAT = "fusions.kernels"
VERSION = 1
OPEN = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Kernel:
    domain: str
    op: str
    first: int
    last: int | None
    """None for an open range such as "13+"."""
    types: Mapping[str, frozenset[str]]

    def covers(self, since: int) -> bool:
        """Match a schema version as the runtime does: an open range matches only its start."""
        return self.first <= since <= (self.last or self.first)

    @property
    def versions(self) -> str:
        if self.last is None:
            return f"{self.first}+"
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"

    def to_json(self) -> dict[str, Any]:
        types = {name: sorted(allowed) for name, allowed in sorted(self.types.items())}
        return {**dataclasses.asdict(self), "types": types}


class KernelTable:
    def __init__(self, provider: str, source: Mapping[str, str], kernels: Iterable[Kernel]) -> None:
        self.provider = provider
        self.source = dict(source)
        """The version of each package that the table came from."""
        grouped = defaultdict(list)
        for kernel in sorted(kernels, key=lambda k: (k.domain, k.op, k.first, str(k.to_json()))):
            grouped[kernel.domain, kernel.op].append(kernel)
        self.by_op: dict[tuple[str, str], list[Kernel]] = dict(grouped)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernels in self.by_op.values() for kernel in kernels]

    def dumps(self) -> str:
        """Return JSON with one kernel on each line, so that two captures compare well."""
        head = {"format": FORMAT, "version": VERSION, "provider": self.provider}
        opening = json.dumps({**head, "source": self.source})[:-1]
        lines = ",\n".join(json.dumps(kernel.to_json()) for kernel in self.kernels)
        return f'{opening}, "kernels": [\n{lines}\n]}}\n'

    @classmethod
    def loads(cls, text: str) -> "KernelTable":
        try:
            data = json.loads(text)
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            if data["version"] > VERSION:
                raise ModelError(f"it has format version {data['version']}; upgrade fusions")
            if not _is_list_of_names([data["provider"]]):
                raise ModelError("it names no provider")
            source = {name: str(version) for name, version in data["source"].items()}
            return cls(data["provider"], source, map(_from_json, data["kernels"]))
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise ModelError(f"it is not a kernel table ({error!r})") from error


def _from_json(entry: dict[str, Any]) -> Kernel:
    match entry:
        case {
            "domain": str(domain),
            "op": str(op),
            "first": int(first),
            "last": None | int() as last,
            "types": dict(types),
        } if op and 1 <= first <= (first if last is None else last):
            if all(_is_list_of_names(allowed) for allowed in types.values()):
                return Kernel(domain, op, first, last, {k: frozenset(v) for k, v in types.items()})
    raise ModelError(f"one of its kernels is malformed: {json.dumps(entry)[:200]}")


def _is_list_of_names(allowed: object) -> bool:
    return isinstance(allowed, list) and all(isinstance(each, str) and each for each in allowed)
