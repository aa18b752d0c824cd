"""The kernels of one provider in every release that has been captured, as one shipped file."""

import dataclasses
import functools
import json
from collections import defaultdict
from importlib import resources
from typing import Any

from fusions.providers import names
from fusions.providers.kernels import Kernel, KernelTable
from fusions.providers.releases import Release


@dataclasses.dataclass(eq=False)
class History:
    provider: str
    sources: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """For each release, the packages that it was captured from."""
    rows: list[list[Any]] = dataclasses.field(default_factory=list)
    """Domain, operator, first and last version, types, and the releases that have this kernel."""

    @functools.cached_property
    def releases(self) -> list[Release]:
        return sorted(map(Release.of, self.sources))

    @functools.cached_property
    def _by_op(self) -> dict[tuple[str, str], list[list[Any]]]:
        found = defaultdict(list)
        for row in self.rows:
            found[row[0], row[1]].append(row)
        return dict(found)

    def kernels(self, release: Release, domain: str, op: str) -> list[Kernel]:
        rows = self._by_op.get((domain, op), ())
        return [_kernel(row) for row in rows if release in _releases(row[-1])]

    def table(self, release: Release) -> KernelTable:
        kernels = (kernel for key in self._by_op for kernel in self.kernels(release, *key))
        return KernelTable(self.provider, self.sources[str(release)], kernels)

    def including(self, release: Release, table: KernelTable) -> "History":
        tables = {each: self.table(each) for each in self.releases} | {release: table}
        holders = defaultdict(list)
        for each in sorted(tables):
            for kernel in tables[each].kernels:
                types = {
                    name: " ".join(sorted(kernel.types[name])) for name in sorted(kernel.types)
                }
                key = json.dumps([kernel.domain, kernel.op, kernel.first, kernel.last, types])
                holders[key].append(each)
        rows = [[*json.loads(key), _spans(holders[key], sorted(tables))] for key in sorted(holders)]
        return History(self.provider, {str(r): tables[r].source for r in sorted(tables)}, rows)

    def dumps(self) -> str:
        lines = ",\n".join(map(json.dumps, self.rows))
        return f'{{"sources": {json.dumps(self.sources, indent=1)},\n"rows": [\n{lines}\n]}}\n'


@functools.cache
def shipped(provider: str) -> History | None:
    if provider not in names.FULL_NAMES.values():
        return None
    file = resources.files(__package__) / "tables" / f"{names.short(provider)}.json"
    return History(provider, **json.loads(file.read_bytes())) if file.is_file() else None


def _kernel(row: list[Any]) -> Kernel:
    domain, op, first, last, types, _ = row
    return Kernel(domain, op, first, last, {k: frozenset(v.split()) for k, v in types.items()})


def _spans(some: list[Release], every: list[Release]) -> str:
    """Spell releases as runs, such as "1.20-1.23 1.25-1.25"."""
    runs: list[list[Release]] = []
    for release in sorted(set(some)):
        if runs and every.index(runs[-1][-1]) + 1 == every.index(release):
            runs[-1].append(release)
        else:
            runs.append([release])
    return " ".join(f"{run[0]}-{run[-1]}" for run in runs)


@functools.cache
def _releases(spans: str) -> frozenset[Release]:
    runs = [[Release.of(end) for end in run.split("-")] for run in spans.split()]
    return frozenset(Release(a.major, n) for a, b in runs for n in range(a.minor, b.minor + 1))
