"""Rewrite ONNX graphs for the ONNX Runtime execution provider that will run them."""

import importlib
from typing import TYPE_CHECKING, Any

from fusions.errors import (
    CheckError,
    FallbackError,
    FusionsError,
    ModelError,
    OptionError,
    RunError,
    WriteError,
)

if TYPE_CHECKING:
    from fusions.api import explain, optimize
    from fusions.pipeline import Pipeline
    from fusions.report.data import Report
    from fusions.results import FolderResult, Result
    from fusions.rewrite import Match, Pass, Stage, any_op, number, op, rule, var
    from fusions.runtime.verify import verify
    from fusions.surgeon import graphsurgeon_pass

__all__ = [
    "CheckError",
    "FallbackError",
    "FolderResult",
    "FusionsError",
    "Match",
    "ModelError",
    "OptionError",
    "Pass",
    "Pipeline",
    "Report",
    "Result",
    "RunError",
    "Stage",
    "WriteError",
    "any_op",
    "explain",
    "graphsurgeon_pass",
    "number",
    "op",
    "optimize",
    "rule",
    "var",
    "verify",
]

# Loaded on first use, so that `fusions --help` does not wait for onnx.
_HOMES = {
    **dict.fromkeys(("explain", "optimize"), "api"),
    **dict.fromkeys(("FolderResult", "Result"), "results"),
    **dict.fromkeys(("Match", "Pass", "Stage", "any_op", "number", "op", "rule", "var"), "rewrite"),
    "Pipeline": "pipeline",
    "Report": "report.data",
    "verify": "runtime.verify",
    "graphsurgeon_pass": "surgeon",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
