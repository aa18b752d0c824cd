"""Compare operator counts with what a test expects, and say why they differ."""

from collections import Counter
from collections.abc import Mapping, Sequence

from fusions.errors import CheckError
from fusions.report.data import Report


def count_faults(
    found: Mapping[str, int], expected: Mapping[str, int], reports: Sequence[Report] = ()
) -> str | None:
    """Describe the counts that are off, followed by the fusions that were refused."""
    lines = [
        f"{op}: expected {count}, found {found.get(op, 0)}"
        for op, count in expected.items()
        if found.get(op, 0) != count
    ]
    refusals = [
        f"{each.name} was refused at {each.nodes[0]!r}"
        + (f" and {len(each.nodes) - 1} more" if len(each.nodes) > 1 else "")
        + f": {each.reason}"
        for report in reports
        for each in report.near_misses
    ]
    return "\n  ".join(["operator counts differ:", *lines, *refusals[:20]]) if lines else None


def require_counts(reports: Sequence[Report], expected: Mapping[str, int]) -> None:
    """Check the totals over one or more results."""
    total = sum((Counter(report.after.ops) for report in reports), Counter[str]())
    if faults := count_faults(total, expected, reports):
        raise CheckError(faults)
