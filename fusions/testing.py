"""Assertions for regression tests.

Each takes what `optimize` takes or returns. For a folder, it covers all the models in it.
"""

import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from fusions import interop
from fusions.api import explain
from fusions.files.folder import contents
from fusions.graph import label, walk
from fusions.providers import names
from fusions.providers.placement import PROVIDER
from fusions.providers.support import HARMLESS
from fusions.report.data import Report
from fusions.report.expectations import count_faults
from fusions.results import FolderResult, Result
from fusions.runtime.verify import verify


def op_counts(subject: Any) -> dict[str, int]:
    """Count nodes by operator name, subgraphs included."""
    return dict(sorted(Counter(node.op_type for node in _nodes(subject)).items()))


def assert_op_counts(subject: Any, counts: Mapping[str, int] = {}, /, **more: int) -> None:
    """`assert_op_counts(result, BiasGelu=12, Erf=0)`. Operators that are not named are free."""
    __tracebackhide__ = True
    reports = _reports(subject)
    if faults := count_faults(op_counts(subject), {**counts, **more}, reports):
        raise AssertionError(faults)


def assert_owners(subject: Any, **owners: str) -> None:
    """`assert_owners(result, BiasGelu="webgpu")`: there are such nodes, and all have that owner."""
    __tracebackhide__ = True
    nodes, faults = _nodes(subject), []
    for op, ep in owners.items():
        found = [(n, n.metadata_props.get(PROVIDER)) for n in nodes if n.op_type == op]
        if not found:
            faults.append(f"there is no {op}")
        faults += [
            f"{op} {label(node)!r}: expected {names.resolve(ep)}, found {owner}"
            for node, owner in found
            if owner != names.resolve(ep)
        ]
    if faults:
        raise AssertionError("\n  ".join(["owners differ:", *faults]))


def assert_no_fallback(subject: Any, ep: str | None = None, *, strict: bool = False) -> None:
    """Assert that no computation falls back to the CPU, and that nothing is read back.

    Shape arithmetic, and the preparing of inputs for a single upload, pass unless `strict`.
    """
    __tracebackhide__ = True
    if ep is None and _reports(subject):
        surveys = [report.after for report in _reports(subject)]
    else:
        surveys = [explain(model, ep or "webgpu").before for model in _models(subject)]
    faults = [
        f"{len(each.nodes)} x {each.op} ({each.cause}: {each.detail}), such as {each.nodes[0]!r}"
        for found in surveys
        for each in found.fallbacks
        if strict or each.cause not in HARMLESS
    ]
    readbacks = Counter(
        c.cause for each in surveys for c in each.copies if c.direction == "readback"
    )
    faults += [f"{count} x a readback: {cause}" for cause, count in readbacks.items()]
    if faults:
        raise AssertionError("\n  ".join(["work falls back to the CPU:", *faults]))


def assert_same_values(original: Any, subject: Any, ep: str | None = None, **options: Any) -> None:
    """Run both models, as `fusions.verify` does and with its options."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(subject, FolderResult):
            subject.save(folder)
            subject = folder
        verdict = verify(original, getattr(subject, "model", subject), ep, **options)
    if not verdict:
        raise AssertionError(verdict.summary)


def _parts(subject: Any) -> list[Any]:
    if interop.is_folder(subject):
        return [Path(subject, name) for name in contents(Path(subject)).models]
    return list(subject.results.values()) if isinstance(subject, FolderResult) else [subject]


def _reports(subject: Any) -> list[Report]:
    return [part.report for part in _parts(subject) if isinstance(part, Result)]


def _models(subject: Any) -> list[ir.Model]:
    models = (part.model if isinstance(part, Result) else part for part in _parts(subject))
    return [each if isinstance(each, ir.Model) else interop.to_ir(each) for each in models]


def _nodes(subject: Any) -> list[ir.Node]:
    return [node for model in _models(subject) for node in walk(model.graph)]
