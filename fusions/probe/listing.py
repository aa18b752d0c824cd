"""Show what a probe found, and write its models."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from fusions.files import Plan
from fusions.probe.campaign import Findings, Kind
from fusions.report.terminal import plain, printable, table


def summary(found: Findings) -> Iterator[RenderableType]:
    yield plain(found.where, "bold")
    rows = [
        (name, found.failures[kind], kind.symptom, _cause(kind), kind.afterwards)
        for name, kind in _named(found).items()
    ]
    if rows:
        header = ["model", "cases", "symptom", "hazard", "after optimize"]
        width = len(header) if any(kind.afterwards for kind in found.failures) else len(header) - 1
        yield table(header[:width], (row[:width] for row in rows))
    yield plain(
        f"Compared {found.compared.total():,} cases of {len(found.compared)} operators: "
        f"{found.failures.total():,} wrong or failing. The CPU gave no result to compare with "
        f"for {found.rejected.total():,} more."
    )
    outcomes = Counter(kind.afterwards for kind in found.failures.elements() if kind.afterwards)
    if outcomes:
        yield plain(f"After optimize: {'; '.join(f'{n:,} {how}' for how, n in outcomes.items())}.")
    if passing := +found.passing:
        yield plain(
            f"{passing.total()} more failed only after other cases, as when the runtime reuses a "
            f"shader that does not fit: {', '.join(sorted(passing))}."
        )
    if found.uncovered:
        yield plain(f"No cases are generated for {', '.join(found.uncovered)}.")


def save(found: Findings, folder: Path) -> None:
    plan = Plan()
    for name, kind in _named(found).items():
        text, detail = found.samples[kind]
        comments = found.where, detail, f"Hazard: {_cause(kind)}"
        heading = "".join(f"# {printable(each)}\n" for each in comments)
        plan.text(folder / f"{name}.onnxtxt", heading + text)
    plan.write()


def _named(found: Findings) -> dict[str, Kind]:
    """Number the kinds of each operator. The news come last, where a terminal shows them."""
    named, seen = {}, Counter[str]()
    for kind in sorted(found.failures, key=lambda each: (each.is_news, each[:3])):
        seen[kind.op] += 1
        named[f"{kind.op}-{seen[kind.op]}"] = kind
    return named


def _cause(kind: Kind) -> str:
    return ", ".join(kind.hazards) or "UNEXPLAINED"
