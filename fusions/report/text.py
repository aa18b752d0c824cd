"""Reports for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding

from fusions.providers.names import short
from fusions.providers.support import HARMLESS
from fusions.report.data import Finding, Report, Survey
from fusions.report.terminal import plain, table

_LISTED = 3


def totals(report: Report) -> list[tuple[str, int, int]]:
    """Return the headline figures, before and after."""
    before, after = report.before, report.after
    rows = [("nodes", before.nodes, after.nodes)]
    for owner in dict.fromkeys((*after.owners, *before.owners)):
        rows.append((f"on {short(owner)}", before.owners.get(owner, 0), after.owners.get(owner, 0)))
    if before.copies or after.copies:
        rows.append(("readbacks", before.readbacks, after.readbacks))
        rows.append(("uploads", before.uploads, after.uploads))
        rows.append(("inputs read on the device", before.inputs, after.inputs))
    return rows


def summary(report: Report) -> Iterator[RenderableType]:
    yield table(("", "before", "after"), totals(report))
    new = [f"{n} {op}" for op, n in report.after.ops.items() if op not in report.before.ops]
    if new:
        yield plain(f"New operators: {', '.join(new)}.")
    costly = [each for each in report.after.fallbacks if each.cause not in HARMLESS]
    if costly or report.after.readbacks:
        ops = ", ".join(dict.fromkeys(each.op for each in costly)) or "shape arithmetic"
        yield plain(f"Still on the CPU: {ops}. `fusions explain` says why.")
    for hazard in report.after.hazards:
        yield plain(f"Hazard in {_some(hazard.nodes)}: {hazard.reason}", "yellow")
    if refused := sum(len(each.nodes) for each in report.near_misses):
        yield plain(f"Near misses: {refused}. `fusions explain` lists them.")
    yield from map(plain, report.notes)


def explanation(report: Report) -> Iterator[RenderableType]:
    model = report.before
    if report.nodes:
        yield plain("Nodes", "bold")
        rows = [
            (n.name, n.op, n.domain, n.opset, n.since, n.types, short(n.owner))
            for n in report.nodes
        ]
        yield table(("name", "operator", "domain", "opset", "since", "types", "owner"), rows)
    yield from _section("CPU fallbacks", _fallbacks(model))
    yield from _section("Copies, worst first", _copies(model))
    yield from _section("Kernel hazards", _findings(model.hazards))
    yield from _section("Near misses", _findings(report.near_misses))
    yield ""
    yield plain("With `fusions optimize`", "bold")
    yield table(("", "now", "then"), totals(report))
    yield from map(plain, report.notes)


def _section(title: str, entries: Iterable[Sequence[str]]) -> Iterator[RenderableType]:
    yield ""
    yield plain(title, "bold")
    for head, *details in list(entries) or [["None."]]:
        yield Padding(plain(head), (0, 0, 0, 2), expand=False)
        yield from (Padding(plain(line, "dim"), (0, 0, 0, 6), expand=False) for line in details)


def _fallbacks(model: Survey) -> Iterator[Sequence[str]]:
    for each in model.fallbacks:
        yield (
            f"{len(each.nodes)} x {each.op} ({each.domain}, opset {each.opset}, "
            f"since {each.since}; {each.types})",
            f"{each.cause}: {each.detail}",
            f"remedy: {each.remedy}",
            _some(each.nodes),
        )


def _copies(model: Survey) -> Iterator[Sequence[str]]:
    groups = defaultdict(list)
    for copy in model.copies:
        groups[copy.direction, copy.type, copy.cause, copy.shape_only, copy.graph].append(copy.node)
    for (direction, dtype, cause, shape_only, graph), nodes in groups.items():
        where = f" in {graph}" if graph else ""
        remark = ["made only for Shape, Size or Reshape, which do not read the data"] * shape_only
        yield f"{len(nodes)} x {direction} of {dtype}{where}", cause, *remark, _some(nodes)


def _findings(findings: list[Finding]) -> Iterator[Sequence[str]]:
    for each in findings:
        yield f"{len(each.nodes)} x {each.name}", each.reason, _some(each.nodes)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
