"""How one kernel table falls short of another, or of the ONNX standard."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx

from fusions.analysis.schemas import short_type
from fusions.providers.kernels import Kernel, KernelTable


class Gap(enum.StrEnum):
    MISSING = "missing operator"
    STALE = "stale version range"
    TYPES = "missing types"
    OTHER_DOMAIN = "other domain"
    OLD = "old versions only"
    SPLITS = "harmless extra splits"


class Difference(NamedTuple):
    gap: Gap
    op: str
    detail: str


def standard_table() -> KernelTable:
    """Return the ONNX standard as a table with one kernel for each schema."""
    kernels = (
        Kernel(
            schema.domain,
            schema.name,
            schema.since_version,
            schema.since_version,
            {
                each.type_param_str: frozenset(map(short_type, each.allowed_type_strs))
                for each in schema.type_constraints
            },
        )
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.domain == "" and not schema.deprecated
    )
    return KernelTable("ONNX", {"onnx": onnx.__version__}, kernels)


def diff(table: KernelTable, reference: KernelTable) -> list[Difference]:
    """Return what `reference` has and `table` lacks, sorted by kind."""
    domains = defaultdict(list)
    for domain, op in table.by_op:
        domains[op].append(domain or "ai.onnx")
    standard = standard_table()
    found: list[Difference] = []
    for (domain, op), theirs in reference.by_op.items():
        name = f"{domain}.{op}" if domain else op
        if (ours := table.by_op.get((domain, op))) is not None:
            schemas = [kernel.first for kernel in standard.by_op.get((domain, op), [])]
            found += (Difference(gap, name, text) for gap, text in _gaps(ours, theirs, schemas))
        elif op in domains:
            found.append(Difference(Gap.OTHER_DOMAIN, name, f"only in {', '.join(domains[op])}"))
        else:
            found.append(Difference(Gap.MISSING, name, _ranges(theirs)))
    return sorted(found, key=lambda each: (list(Gap).index(each.gap), each.op))


def _gaps(
    ours: list[Kernel], theirs: list[Kernel], schemas: list[int]
) -> Iterator[tuple[Gap, str]]:
    versions = schemas or sorted({kernel.first for kernel in (*ours, *theirs)})
    covered = [v for v in versions if any(kernel.covers(v) for kernel in ours)]
    wanted = [v for v in versions if any(kernel.covers(v) for kernel in theirs)]
    lacking = [v for v in wanted if v not in covered]
    if stale := [v for v in lacking if v > ours[0].first]:
        yield Gap.STALE, f"{_ranges(ours)} misses version {', '.join(map(str, stale))}"
    if old := [v for v in lacking if v < ours[0].first]:
        yield Gap.OLD, f"lacks only version {', '.join(map(str, old))}, before {ours[0].first}"
    if shared := [v for v in covered if v in wanted]:
        have, want = _types(ours, shared[-1]), _types(theirs, shared[-1])
        missing = {name: want[name] - have[name] for name in sorted(want.keys() & have.keys())}
        if listed := [f"{name}: {', '.join(sorted(t))}" for name, t in missing.items() if t]:
            yield Gap.TYPES, "; ".join(listed)
    if schemas and (extra := sorted({kernel.first for kernel in ours} - {*schemas, 1})):
        yield Gap.SPLITS, f"a range starts at {', '.join(map(str, extra))}, where no schema does"
    elif (
        not lacking
        and covered == wanted
        and len({k.first for k in ours}) > len({k.first for k in theirs})
    ):
        yield Gap.SPLITS, f"{_ranges(ours)} for {_ranges(theirs)}"


def _types(kernels: list[Kernel], version: int) -> dict[str, set[str]]:
    found: dict[str, set[str]] = defaultdict(set)
    for kernel in kernels:
        for name, allowed in kernel.types.items() if kernel.covers(version) else ():
            found[name] |= {each for each in allowed if "(" not in each}
    return found


def _ranges(kernels: Iterable[Kernel]) -> str:
    return ", ".join(dict.fromkeys(kernel.versions for kernel in kernels))
