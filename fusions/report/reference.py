"""The pass reference, generated from the passes."""

from collections.abc import Iterable
from itertools import groupby

from fusions.providers.names import short
from fusions.rewrite import Pass

_INTRODUCTION = """# Passes

`fusions passes --markdown` generates this page. The stages run in this order, and again until
nothing changes. A pass touches only nodes whose owner is in its allowlist. Level 1 emits standard
ONNX; a pass that is listed at both levels uses the runtime's own operator at Level 2 where the
model's opset has no standard one.
"""


def allowlist(each: Pass) -> str:
    return "any" if each.providers is None else ", ".join(sorted(map(short, each.providers)))


def markdown(passes: Iterable[Pass]) -> str:
    lines = [_INTRODUCTION]
    for stage, group in groupby(passes, lambda each: each.runs_in):
        lines += [f"## {stage.name.title()}\n", "| Pass | Level | Allowlist | What it does |"]
        lines.append("|---|---|---|---|")
        for each in group:
            summary = " ".join(each.summary.split()).replace("*", r"\*")
            lines.append(f"| {each.name} | {each.level} | {allowlist(each)} | {summary} |")
        lines.append("")
    return "\n".join(lines)
