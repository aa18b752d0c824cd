"""Patterns, the matcher and the driver: all that is needed to write a pass."""

from fusions.rewrite.editor import Editor
from fusions.rewrite.match import Match, Replacement
from fusions.rewrite.passes import Pass, Stage, cleanup, lowering, planner, rule
from fusions.rewrite.patterns import Pattern, any_op, number, op, var, whole
from fusions.rewrite.refusal import Choice, Refusal

__all__ = [
    "Choice",
    "Editor",
    "Match",
    "Pass",
    "Pattern",
    "Refusal",
    "Replacement",
    "Stage",
    "any_op",
    "cleanup",
    "lowering",
    "number",
    "op",
    "planner",
    "rule",
    "var",
    "whole",
]
