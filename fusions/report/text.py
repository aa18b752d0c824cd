"""Reports for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.filesize import decimal
from rich.padding import Padding

from fusions.analysis.operators import NORMS
from fusions.providers.names import short
from fusions.providers.support import HARMLESS
from fusions.report.data import Conversion, Cost, Finding, Report, Survey
from fusions.report.terminal import plain, table

_LISTED = 3
_FUSED = frozenset(
    {"MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding", *NORMS}
    | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
    | {"Gelu", "BiasGelu", "FastGelu", "QuickGelu"}
)


def totals(report: Report) -> list[tuple[str, int | str, int | str]]:
    """Return the headline figures, before and after."""
    before, after = report.before, report.after
    rows: list[tuple[str, int | str, int | str]] = [("nodes", before.nodes, after.nodes)]
    if before.copies or after.copies:
        rows.append(("work left to the CPU", _costly(before).total(), _costly(after).total()))
        rows.append(("copies from the GPU", before.readbacks, after.readbacks))
        rows.append(("copies to the GPU", before.uploads, after.uploads))
    if before.bytes is not None and after.bytes is not None:
        rows.append(("size", decimal(before.bytes), decimal(after.bytes)))
    return rows


def summary(report: Report) -> Iterator[RenderableType]:
    yield table(("", "before", "after"), totals(report))
    ops = report.after.ops
    if fused := [f"{ops[op]} {op}" for op in ops if op not in report.before.ops and op in _FUSED]:
        yield plain(f"Fused: {', '.join(fused)}.")
    yield from map(plain, conversion_lines(report.conversion))
    for repair in report.repairs:
        yield plain(f"Repaired {_some(repair.nodes)}: {repair.reason}")
    if costly := _costly(report.after):
        yield plain(f"Still on the CPU: {', '.join(costly)}. `fusions explain` says why.")
    for hazard in report.after.hazards:
        yield plain(f"Hazard in {_some(hazard.nodes)}: {hazard.reason}", "yellow")
    if refused := sum(len(each.nodes) for each in report.near_misses):
        yield plain(f"Patterns left as they are: {refused}. `fusions explain` says why.")
    yield from _closing(report)


def conversion_lines(conversion: Conversion | None) -> Iterator[str]:
    if conversion is None:
        return
    types = Counter(layer.type for layer in conversion.layers)
    matrices = ", ".join(f"{count} in {name}" for name, count in types.most_common())
    calibrated = f", calibrated on {conversion.calibration}" if conversion.calibration else ""
    yield f"Converted to {conversion.dtype}{calibrated}." + f" Matrices: {matrices}." * bool(types)
    yield from map(described, conversion.costs)
    if not conversion.costs:
        yield "That changes the outputs; --verify measures by how much."


def described(cost: Cost) -> str:
    if cost.kl is None:
        figures = f"a relative error of {cost.relative:.2g} and a cosine of {cost.cosine:.5f}"
    else:
        figures = f"a KL divergence of {cost.kl:.2g}, and {cost.top_token:.0%} the same top token"
    return f"On {cost.where}, {cost.output!r} has {figures}."


def _costly(model: Survey) -> Counter[str]:
    """Count the fallbacks, other than the few sizes and checks that belong on the CPU."""
    found = (each for each in model.fallbacks if each.cause not in HARMLESS)
    return Counter(each.op for each in found for _ in each.nodes)


def _closing(report: Report) -> Iterator[RenderableType]:
    if report.runtimes:
        yield plain(f"Made for {', '.join(report.runtimes)}; it may be wrong on other runtimes.")
    if report.oldest_runtime:
        yield plain(f"Needs ONNX Runtime {report.oldest_runtime} or later.")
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
    if report.choices:
        yield from _section("Faster as they are", _findings(report.choices))
    if report.repairs:
        yield from _section("`fusions optimize` repairs", _findings(report.repairs))
    if report.checks:
        yield from _section("The result stops with an error if", ([c] for c in report.checks))
    if report.hints:
        lines = ((h.flags, f"gains: {h.gains}", f"gives up: {h.gives_up}") for h in report.hints)
        yield from _section("Flags that would make it faster", lines)
    yield ""
    yield plain("With `fusions optimize`", "bold")
    yield table(("", "now", "then"), totals(report))
    yield from _closing(report)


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
        if shape_only:
            cause += "; it is made only for Shape, Size or Reshape, which do not read the data"
        yield f"{len(nodes)} x {direction} of {dtype}{where}", cause, _some(nodes)


def _findings(findings: list[Finding]) -> Iterator[Sequence[str]]:
    for each in findings:
        yield f"{len(each.nodes)} x {each.name}", each.reason, _some(each.nodes)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
