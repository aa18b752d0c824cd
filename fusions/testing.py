"""Assertions for regression tests. Each takes a `Result`, or any model that `optimize` takes."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from fusions import interop
from fusions.api import Result, explain
from fusions.graph import count_ops, label, walk
from fusions.providers import names
from fusions.providers.placement import PROVIDER
from fusions.providers.support import HARMLESS
from fusions.report.expectations import count_faults
from fusions.runtime.verify import verify


def op_counts(subject: Any) -> dict[str, int]:
    """Count nodes by operator name, subgraphs included."""
    return count_ops(_model(subject).graph)


def assert_op_counts(subject: Any, counts: Mapping[str, int] = {}, /, **more: int) -> None:
    """`assert_op_counts(result, BiasGelu=12, Erf=0)`. Operators that are not named are free."""
    __tracebackhide__ = True
    reports = [subject.report] if isinstance(subject, Result) else []
    if faults := count_faults(op_counts(subject), {**counts, **more}, reports):
        raise AssertionError(faults)


def assert_owners(subject: Any, **owners: str) -> None:
    """`assert_owners(result, BiasGelu="webgpu")`: there are such nodes, and all have that owner."""
    __tracebackhide__ = True
    nodes, faults = list(walk(_model(subject).graph)), []
    for op, ep in owners.items():
        found = [(n, n.metadata_props.get(PROVIDER)) for n in nodes if n.op_type == op]
        faults += [f"there is no {op}"] * (not found)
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
    own = isinstance(subject, Result) and ep is None
    found = subject.report.after if own else explain(_model(subject), ep or "webgpu").before
    faults = [
        f"{len(each.nodes)} x {each.op} ({each.cause}: {each.detail}), such as {each.nodes[0]!r}"
        for each in found.fallbacks
        if strict or each.cause not in HARMLESS
    ]
    faults += [f"a readback: {c.cause}" for c in found.copies if c.direction == "readback"]
    if faults:
        raise AssertionError("\n  ".join(["work falls back to the CPU:", *faults]))


def assert_same_values(original: Any, subject: Any, ep: str | None = None, **options: Any) -> None:
    """Run both models, as `fusions.verify` does and with its options."""
    __tracebackhide__ = True
    verdict = verify(original, _model(subject), ep, **options)
    if not verdict:
        raise AssertionError(verdict.summary)


def _model(subject: Any) -> ir.Model:
    model = subject.model if isinstance(subject, Result) else subject
    return model if isinstance(model, ir.Model) else interop.to_ir(model)
