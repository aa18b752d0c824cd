"""One message that names the cause, a non-zero exit, no traceback, and nothing lost."""

import errno
import itertools
import os
import signal
import subprocess
import sys

import models
import onnx
import pytest
from helpers import assert_same, parse, saved
from test_files import NEGATE, externally

import fusions
from fusions import cli, weights


@pytest.fixture
def fails(tmp_path, capsys, monkeypatch):
    """Run `optimize` over an existing output, and return the message."""

    def run(source, *flags, code=2):
        output = tmp_path / "out.onnx"
        output.write_bytes(b"precious")
        before = set(tmp_path.iterdir())
        monkeypatch.setattr(sys, "argv", ["fusions", "optimize", str(source), str(output), *flags])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        message = capsys.readouterr().err
        assert (exit_.value.code, output.read_bytes(), set(tmp_path.iterdir())) == (
            code,
            b"precious",
            before,
        ), message
        assert message.startswith("fusions: error: ") and (code == 1 or message.count("\n") == 1)
        return message

    return run


def nested(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        body = f"""y{level + 1} = If <then_branch = t () => (y{level}) {{ {body} }},
            else_branch = e () => (n) {{ n = Neg(x) }}> (c)"""
    return parse(f"g (float x, bool c) => (y{depth}) {{ {body} }}").SerializeToString()


def doubling(depth, last="Neg(x)"):
    head = '<domain: "f", opset_import: ["" : 17, "f" : 1]>'
    calls = [
        f"{head} F{i} (x) => (y) {{ a = f.F{i + 1}(x)  y = f.F{i + 1}(a) }}" for i in range(depth)
    ]
    main = """<ir_version: 10, opset_import: ["" : 17, "f" : 1]>
        g (float x) => (float y) { y = f.F0(x) }"""
    return parse(
        " ".join([main, *calls, f"{head} F{depth} (x) => (y) {{ y = {last} }}"])
    ).SerializeToString()


def graph(body):
    return parse(f"g (float[N] x) => (float[N] y) {{ {body} }}").SerializeToString()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (models.encoder().SerializeToString()[:30_000], "truncated"),
        (b"\n<!DOCTYPE html><html>Sign in", "an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\x14\0\0\0ORTM\0\0", "ORT format"),
        (b"PK\x03\x04 some archive", "not an ONNX model"),
        (graph("a = Neg(y)  y = Neg(a)"), "cycle"),
        (graph("y = Add(x, ghost)"), "'ghost', which is undefined"),
        (graph("a = Neg(x)"), "output 'y' is undefined"),
        (graph("y = Neg(x)  y = Abs(x)"), "y"),
        (graph("y = Add(x)"), "lacks its input B"),
        (graph("y = Cast(x)"), "lacks its attribute to"),
        (nested(26), "limit of 24 levels"),
        (doubling(40), "limit of 1,000,000 nodes"),
        (doubling(2, "f.F0(x)"), "call themselves"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file(content, cause, fails, tmp_path):
    (tmp_path / "in.onnx").write_bytes(content)
    assert cause in fails(tmp_path / "in.onnx")


def test_a_missing_file_and_bad_text(fails, tmp_path):
    assert "No such file" in fails(tmp_path / "absent.onnx")
    (tmp_path / "in.onnxtxt").write_text("g (float x => ")
    assert "not valid ONNX text" in fails(tmp_path / "in.onnxtxt")


def test_a_missing_or_short_data_file(fails, tmp_path):
    source = externally(models.encoder(), tmp_path / "in.onnx")
    os.truncate(tmp_path / "in.onnx_data", 5000)
    assert "in.onnx_data is too short" in fails(source)
    (tmp_path / "in.onnx_data").unlink()
    assert "in.onnx_data is missing" in fails(source)


@pytest.mark.parametrize("location", ["../secret", "{absolute}", "link"])
def test_a_data_path_that_leaves_the_folder(location, fails, tmp_path):
    source = externally(models.encoder(), tmp_path / "model" / "in.onnx")
    secret = source.with_name("in.onnx_data").rename(tmp_path / "secret")
    source.with_name("link").symlink_to(secret)
    model = onnx.load(source, load_external_data=False)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.external_data):
        tensor.external_data[0].value = location.format(absolute=secret)
    source.write_bytes(model.SerializeToString())
    assert "leaves the model's folder" in fails(source)


def test_an_output_that_would_overwrite_the_inputs_data(tmp_path):
    source = externally(models.encoder(), tmp_path / "out.onnx").rename(tmp_path / "in.onnx")
    with pytest.raises(fusions.WriteError, match="input's data file"):
        fusions.optimize(source).save(tmp_path / "out.onnx_data")
    fusions.optimize(source).save(tmp_path / "out.onnx")
    onnx.load(source)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ep webgup", "did you mean 'webgpu'"),
        ("--skip GeluFuson", "did you mean 'GeluFusion'"),
        ("--only zzz", "unknown pass"),
        ("--assign nothing=cpu", "matches the name of no node"),
        ("--assign cpu", "--assign cannot read"),
        ("--dim n=2", "did you mean 'N'"),
        ("--dim N=two", "--dim cannot read"),
        ("--input-shape x=2,3", "cannot become [2, 3]"),
        ("--level 3", "1 or 2"),
        ("--ep cpu --enable-int64", "need --ep webgpu"),
        ("--ep webgpu --adapter intel", "unknown adapter"),
        ("--ep cuda --no-cpu-fallback", "kernel table"),
        ("--report r.txt", ".json or .html"),
        ("--kernels absent.json", "No such file"),
        ("--inputs absent.npz", ".npz"),
    ],
)
def test_a_bad_option(flags, cause, fails, tmp_path):
    assert cause in fails(saved(parse(NEGATE), tmp_path / "in.onnx"), *flags.split())


def test_failed_checks_write_nothing(fails, tmp_path):
    source = saved(models.encoder(), tmp_path / "in.onnx")
    message = fails(source, "--expect", "BiasGelu=2", code=1)
    assert "BiasGelu: expected 2, found 0" in message and "it needs Level 2" in message
    assert "'/seen/Cast" in fails(source, "--ep", "webgpu", "--no-cpu-fallback", code=1)


def test_a_huge_constant_is_not_built():
    model = parse(
        "g () => (y) <int64[2] s = {1000000,1000000}> { a = ConstantOfShape(s)  y = Neg(a) }"
    )
    assert fusions.optimize(model).report.after.ops == {"ConstantOfShape": 1, "Neg": 1}


@pytest.mark.parametrize("flags", [[], ["--external-data"]])
def test_a_full_disk(flags, fails, tmp_path, monkeypatch):
    def full(tensor):
        yield b"some"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = saved(models.encoder(), tmp_path / "in.onnx")
    (tmp_path / "out.onnx_data").write_bytes(b"old data")
    monkeypatch.setattr(weights, "chunks", full)
    assert "No space left" in fails(source, "--skip", "WeightDeduplication", *flags)
    assert (tmp_path / "out.onnx_data").read_bytes() == b"old data"


# Sends itself a signal just before the n-th time that it creates, renames or removes a file.
_INTERRUPTED = """
import itertools, os, signal, sys
from fusions import cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
sign, n, count = int(sys.argv.pop()), int(sys.argv.pop()), itertools.count()
def hook(event, args):
    ours = event in ("open", "os.rename", "os.remove") and ".fusions-" in str(args[0])
    if ours and next(count) == n:
        os.kill(os.getpid(), sign)
sys.addaudithook(hook)
cli.main()
"""


@pytest.mark.extended
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGINT])
def test_a_model_and_its_data_survive_an_interruption_at_any_step(sign, tmp_path, child):
    for step in itertools.count():
        path = externally(models.decoder(1), tmp_path / str(step) / "m.onnx")
        line = [
            sys.executable,
            "-c",
            _INTERRUPTED,
            "optimize",
            path,
            path,
            "--ep",
            "webgpu",
            str(step),
            str(sign.value),
        ]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr
        assert_same(child, models.decoder(1), onnx.load(path))
        if done.returncode == 0:
            break
        assert done.returncode == (130 if sign == signal.SIGINT else -sign)
    assert step > 6
