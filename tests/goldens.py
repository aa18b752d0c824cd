"""Read the cases in `golden/`, run them, and spell their results. docs/writing-a-pass.md has the
format."""

import dataclasses
import shlex
from pathlib import Path

import onnx
import onnx_ir as ir
from helpers import SIZES, feeds_for, parse, saved
from typer.testing import CliRunner

import fusions
from fusions import graph
from fusions.cli import app
from fusions.providers import names
from fusions.providers.placement import PROVIDER
from fusions.report.reference import comments
from fusions.rewrite import checks

GOLDENS = sorted((Path(__file__).parent / "golden").glob("*.onnxtxt"))
_MOST_SHOWN = 5


def load(case):
    text = case.read_text()
    return text, parse(text), shlex.split(comments(text, "run")[0])


def feeds(text, model):
    """Make up inputs, with any lengths that the case gives to its dimensions."""
    pairs = (each.split("=") for line in comments(text, "lengths") for each in line.split())
    named = {name: int(length) for name, length in pairs}
    return feeds_for(model, [dataclasses.replace(sizes, named=named) for sizes in SIZES])


def optimized(model, flags, folder):
    source, result, report = folder / "in.onnx", folder / "out.onnx", folder / "report.json"
    line = ["optimize", saved(model, source), result, "--report", report, *flags]
    done = CliRunner().invoke(app, list(map(str, line)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return onnx.load(result), fusions.Report.from_json(report.read_bytes())


def reasons(report):
    return [f"{each.name}: {each.reason}" for each in report.near_misses + report.choices]


def outcome(original, result):
    """Return the `# expect:` lines. A result with the original's nodes and one owner needs one."""
    lines = listing(result)
    nodes, _, owners = zip(*(line.partition(" @") for line in lines))
    if list(nodes) == listing(original) and len(set(owners)) == 1:
        lines = [f"unchanged @{owners[0]}" if owners[0] else "unchanged"]
    before, after = (
        next(each.version for each in model.opset_import if not each.domain)
        for model in (original, result)
    )
    return lines if before == after else [f"opset {after}", *lines]


def listing(model):
    loaded = ir.from_proto(model)
    spelt = {value: value.name for value in (*loaded.graph.inputs, *loaded.graph.outputs)}
    lines = [_line(node, spelt) for node in graph.walk(loaded.graph) if not graph.is_check(node)]
    return lines + [f"stops if {each.partition(';')[0]}" for each in checks.described(loaded)]


def _line(node, spelt):
    settings = ", ".join(
        f"{name}={given:.6g}" if isinstance(given, float) else f"{name}={given}".replace(" ", "")
        for name, given in sorted(graph.attributes(node).items())
        if isinstance(given, int | float | str | tuple)
    )
    call = f"{graph.kind(node)}<{settings}>" if settings else graph.kind(node)
    inputs = ", ".join(_spelling(value, spelt) for value in node.inputs)
    outputs = ", ".join(_spelling(value, spelt) for value in node.outputs)
    line, owner = f"{outputs} = {call}({inputs})", node.metadata_props.get(PROVIDER)
    return f"{line} @{names.short(owner)}" if owner else line


def _spelling(value, spelt):
    if value is None or not value.name:
        return "_"
    if value in spelt or (tensor := graph.constant(value)) is None:
        return spelt.setdefault(value, f"v{len(spelt)}")
    if tensor.size > _MOST_SHOWN:
        return f"W{list(tensor.shape)}".replace(" ", "")
    content = tensor.numpy()
    if content.dtype.kind == "f":
        content = content.astype(float).round(5)
    return str(content.tolist()).replace(" ", "")
