"""Patterns, the matcher and the driver: all that is needed to write a pass."""

from fusions.rewrite.match import Match, Refusal, Replacement
from fusions.rewrite.passes import Kind, Pass, Stage, rule, transform
from fusions.rewrite.patterns import Pattern, any_op, number, op, var, whole
from fusions.rewrite.workspace import Workspace

__all__ = [
    "Kind",
    "Match",
    "Pass",
    "Pattern",
    "Refusal",
    "Replacement",
    "Stage",
    "Workspace",
    "any_op",
    "number",
    "op",
    "rule",
    "transform",
    "var",
    "whole",
]
