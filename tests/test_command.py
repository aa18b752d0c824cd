import json
import os
import pty
import subprocess
import sys

import models
import onnx
import pytest
from helpers import assert_same, command, parse, saved
from test_files import externally

import fusions


def test_help_loads_no_heavy_library():
    line = [sys.executable, "-X", "importtime", "-m", "fusions", "optimize", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--graph-capture" in done.stdout
    assert "onnx" not in done.stderr and "numpy" not in done.stderr


def test_the_summary_is_plain_when_piped_and_the_report_opens_again(tmp_path):
    source, report = saved(models.encoder(), tmp_path / "m.onnx"), tmp_path / "r.json"
    flags = "--ep", "webgpu", "--expect", "BiasGelu=2", "--expect", "Erf=0", "--report", report
    done = command("optimize", source, tmp_path / "out.onnx", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert "2 BiasGelu" in done.stdout and "\x1b" not in done.stdout
    assert json.loads(report.read_bytes())["version"] == 4
    assert (
        fusions.Report.from_json(report.read_bytes()) == fusions.optimize(source, "webgpu").report
    )


def test_progress_shows_on_a_terminal(tmp_path):
    source = saved(models.encoder(), tmp_path / "m.onnx")
    screen, terminal = pty.openpty()
    line = [sys.executable, "-m", "fusions", "optimize", source, source, "--verify"]
    subprocess.run(line, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"m.onnx: verify" in os.read(screen, 1 << 16)


def test_explain_keeps_a_models_text_inert(tmp_path):
    model = parse("g (float[N] x) => (y) { t = Tanh(x)  y = IsNaN(t) }")
    model.graph.node[1].name = "[bold]\x1b]0;title\x07[/nonsense]"
    source = saved(model, tmp_path / "m.onnx")
    shown = command("explain", source, "--all").stdout
    assert "[bold]\\x1b]0;title\\x07[/nonsense]" in shown and "\x1b" not in shown
    assert "no kernel" in shown and "remedy:" in shown and "1 x readback of float[N]" in shown
    (fallback,) = json.loads(command("explain", source, "--json").stdout)["before"]["fallbacks"]
    assert (fallback["op"], fallback["since"], fallback["types"]) == ("IsNaN", 13, "float -> bool")


def test_passes_lists_levels_and_allowlists():
    rows = [
        line.split(maxsplit=2) for line in map(str.strip, command("passes").stdout.splitlines())
    ]
    assert ["GeluFusion", "1", "any"] in rows
    assert ["BiasGeluFusion", "2", "acl, cpu, cuda, dml, webgpu"] in rows


def test_an_export_folder(tmp_path, child):
    export, out = tmp_path / "export", tmp_path / "export" / "optimized"
    externally(models.decoder(), export / "onnx" / "decoder.onnx")
    saved(models.encoder(), export / "encoder.onnx")
    (export / "config.json").write_text("{}")
    for _ in range(2):
        done = command(
            "optimize",
            export,
            out,
            "--ep",
            "webgpu",
            "--expect",
            "MultiHeadAttention=4",
            "--report",
            tmp_path / "r.html",
        )
        assert done.returncode == 0, done.stderr
    written = sorted(str(path.relative_to(out)) for path in out.rglob("*.*"))
    assert written == ["config.json", "encoder.onnx", "onnx/decoder.onnx", "onnx/decoder.onnx_data"]
    assert (tmp_path / "r.onnx.decoder.html").exists()
    assert_same(child, models.decoder(), onnx.load(out / "onnx" / "decoder.onnx"))


def test_fixed_sizes_reach_formulas_and_outputs():
    model = parse(
        """g (float[B,new] x, float[B,old] c, float[B,"old + new"] m) => (float[B,n] y)
        { j = Concat <axis = 1> (c, x)  y = Add(j, m) }"""
    )
    graph = fusions.optimize(model, dims={"old": 5}, input_shapes={"x": [2, 3]}).model.graph
    shapes = [
        [d.dim_value for d in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.output)
    ]
    assert shapes == [[2, 3], [2, 5], [2, 8], [2, 8]]


@pytest.mark.parametrize("ep", ["cpu", "webgpu"])
def test_bench(ep, tmp_path, request):
    request.getfixturevalue("webgpu" if ep == "webgpu" else "child")
    source = saved(models.decoder(), tmp_path / "a.onnx")
    fusions.optimize(source, ep).save(tmp_path / "b.onnx")
    done = command("bench", source, tmp_path / "b.onnx", "--ep", ep, "--rounds", 3)
    rows = [line.split() for line in done.stdout.splitlines() if ".onnx" in line]
    assert len(rows) == 2 and all(float(row[1]) > 0 for row in rows), done.stderr
