"""Each file in `golden/` is a model in ONNX text, with comment lines:

# run: the flags of `fusions optimize`
# refused: part of a reason that the report must give
# expect: one line for each node of the result, and each check; `pytest --update-golden` writes these
"""

import re
import shlex
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
from helpers import assert_same, parse, saved
from typer.testing import CliRunner

import fusions
from fusions import graph
from fusions.cli import app
from fusions.providers import names
from fusions.providers.placement import PROVIDER
from fusions.rewrite import checks

CASES = sorted((Path(__file__).parent / "golden").glob("*.onnxtxt"))


def comments(text, key):
    return re.findall(rf"^# {key}: ?(.*)$", text, re.MULTILINE)


def optimized(model, flags, folder):
    paths = saved(model, folder / "in.onnx"), folder / "out.onnx", "--report", folder / "r.json"
    CliRunner().invoke(app, ["optimize", *map(str, paths), *flags], catch_exceptions=False)
    return onnx.load(paths[1]), fusions.Report.from_json(paths[3].read_bytes())


def listing(model):
    loaded = ir.from_proto(model)
    spelt = {value: value.name for value in (*loaded.graph.inputs, *loaded.graph.outputs)}

    def spell(value):
        if value is None or not value.name:
            return "_"
        if value not in spelt and (content := graph.array(value)) is not None:
            small = content.size <= 5
            return str(
                content.astype(float).round(5).tolist()
                if content.dtype.kind == "f" and small
                else content.tolist()
                if small
                else f"W{list(content.shape)}"
            ).replace(" ", "")
        return spelt.setdefault(value, f"v{len(spelt)}")

    for node in (node for node in graph.walk(loaded.graph) if not graph.is_check(node)):
        settings = graph.attributes(node).items()
        shown = ", ".join(
            f"{k}={v:.6g}" if isinstance(v, float) else f"{k}={v}".replace(" ", "")
            for k, v in sorted(settings)
            if isinstance(v, int | float | str | tuple)
        )
        call = f"{graph.kind(node)}{f'<{shown}>' if shown else ''}"
        inputs, owner = ", ".join(map(spell, node.inputs)), node.metadata_props.get(PROVIDER)
        line = f"{', '.join(map(spell, node.outputs))} = {call}({inputs})"
        yield f"{line} @{names.short(owner)}" if owner else line
    yield from (f"stops if {each.partition(';')[0]}" for each in checks.described(loaded))


def load_case(case):
    text = case.read_text()
    return text, parse(text), shlex.split(comments(text, "run")[0])


def narrowed(model, result):
    """Return the original with the sizes that the result has fixed."""
    fixed = {info.name: info for info in result.graph.input}
    for info in model.graph.input:
        info.CopyFrom(fixed.get(info.name, info))
    return model


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_golden(case, child, tmp_path, request):
    text, model, flags = load_case(case)
    result, report = optimized(model, flags, tmp_path)
    lines = list(listing(result))
    if request.config.getoption("--update-golden"):
        kept = re.sub(r"^# expect:.*\n", "", text, flags=re.MULTILINE)
        case.write_text(text := kept + "".join(f"# expect: {line}\n" for line in lines))
    assert lines == comments(text, "expect")
    reasons = [f"{each.name}: {each.reason}" for each in report.near_misses + report.choices]
    for wanted in comments(text, "refused"):
        assert any(wanted in reason for reason in reasons), reasons
    assert_same(child, narrowed(model, result), result)
    repeatable = [] if "--dim" in flags or "--assign" in flags else flags
    again, _ = optimized(result, repeatable or flags[:2], tmp_path)
    assert list(listing(again)) == lines
    assert again.SerializeToString() == result.SerializeToString()


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if "--ep webgpu" in case.read_text()],
    ids=lambda case: case.stem,
)
def test_golden_on_webgpu(case, webgpu, tmp_path):
    _, model, flags = load_case(case)
    result, _ = optimized(model, flags, tmp_path)
    setup = {
        "enable_int64": "--enable-int64" in flags,
        "graph_capture": "--graph-capture" in flags,
        "cpu_fallback": "--no-cpu-fallback" not in flags,
    }
    assert_same(webgpu, narrowed(model, result), result, names.WEBGPU, **setup)
