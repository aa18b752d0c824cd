"""A result is a good input for other tools, is no larger than its original, and comes in time."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from helpers import assert_close, assert_same, feeds_for, parse, run, saved
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

import fusions
from fusions import testing
from fusions.providers.names import WEBGPU
from fusions.runtime.feeds import Sizes

STORED = Path(__file__).parent / "stored"


def cosine(a, b):
    a, b = a.ravel().astype(float), b.ravel().astype(float)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def with_large_ids(build):
    """Give the model a vocabulary whose ids fp16 cannot hold."""
    model = build()
    (table,) = (each for each in model.graph.initializer if each.name == "Wwords")
    words = np.random.default_rng(0).standard_normal((30_000, 64), np.float32)
    table.CopyFrom(onnx.numpy_helper.from_array(words, table.name))
    return model


def to_fp16(model, folder):
    return convert_float_to_float16(model, keep_io_types=True)


def to_int8(model, folder):
    quantize_dynamic(saved(model, folder / "wide.onnx"), folder / "narrow.onnx")
    return onnx.load(folder / "narrow.onnx")


@pytest.mark.parametrize("convert", [to_fp16, to_int8])
@pytest.mark.parametrize("build", [models.encoder, models.decoder])
@pytest.mark.parametrize("ep", ["webgpu", "cpu"])
def test_a_result_survives_the_stock_converters(convert, build, ep, child, tmp_path):
    model = with_large_ids(build)
    feeds = feeds_for(model, [Sizes(2, 9, 4, padded=False)])
    converted = convert(fusions.optimize(model, ep).model, tmp_path)
    (want,), (got,) = run(child, model, feeds), run(child, converted, feeds)
    assert min(cosine(want[name], got[name]) for name in want) > 0.99


X, W = "float[1,T,256]", "float[256,256]"
SHARED = {
    "packed beside other readers": f"""g ({X} x, {X} z, {W} Wq, {W} Wk, {W} Wv) => (q, k, v, k2, v2)
        {{ q = MatMul(x, Wq)  k = MatMul(x, Wk)  v = MatMul(x, Wv)
           k2 = MatMul(z, Wk)  v2 = MatMul(z, Wv) }}""",
    "scaled in one branch": f"""g ({X} x, bool c, {W} W) => (y) <float k = {{0.25}}>
        {{ y = If <then_branch = t () => ({X} a) {{ m = MatMul(x, W)  a = Mul(m, k) }},
                   else_branch = e () => ({X} b) {{ b = MatMul(x, W) }}> (c) }}""",
    "a tied table": f"""g (int64[1,T] ids, {W} W) => (y)
        {{ x = Gather(W, ids)  t = Transpose(W)  y = MatMul(x, t) }}""",
    "a filling that is broadcast anyway": """g (float[400,400] x) => (y) <int64[2] s = {400,400}>
        { f = ConstantOfShape <value = float[1] {3}> (s)  y = Mul(x, f) }""",
}


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("ep", ["webgpu", "cpu", None])
def test_a_result_does_not_grow(name, ep, child):
    model = parse(SHARED[name])
    result = fusions.optimize(model, ep).model
    assert result.ByteSize() <= model.ByteSize() + 100_000
    assert_same(child, model, result)


def test_a_thousand_products_of_one_input_are_written(tmp_path, child):
    numbers = range(1000)
    weights = ", ".join(f"float[4,4] W{n}" for n in numbers)
    body = " ".join(f"y{n} = MatMul(x, W{n})" for n in numbers)
    model = parse(
        f"g (float[N,4] x, {weights}) => ({', '.join(f'y{n}' for n in numbers)}) {{{body}}}"
    )
    fusions.optimize(saved(model, tmp_path / "m.onnx"), "webgpu").save(tmp_path / "m.onnx")
    assert_same(child, model, onnx.load(tmp_path / "m.onnx"))


def test_long_chains_of_sizes_keep_their_values(child):
    step = """s{n} = Shape(x{n})  l{n} = Gather(s{n}, zero)  c{n} = Greater(l{n}, one)
        x{m} = If <then_branch = t{n} () => (a{n}) {{ a{n} = Neg(x{n}) }},
                   else_branch = e{n} () => (b{n}) {{ b{n} = Add(x{n}, u) }}> (c{n})"""
    body = "\n".join(step.format(n=n, m=n + 1) for n in range(250))
    model = parse(
        f"g (float[?] x0, float[1] u) => (x250) <int64 zero = {{0}}, int64 one = {{1}}> {{{body}}}"
    )
    assert_same(child, model, fusions.optimize(model, "webgpu").model)


@pytest.mark.parametrize(
    "text",
    [
        """g (float[B,4,S,8] q, float[B,1,8,T] k, float[B,1,T,8] v, float[B,4,S,T] bias) => (y)
        { s = MatMul(q, k)  u = Add(s, bias)  p = Softmax(u)  y = MatMul(p, v) }""",
        """g (float[B,S,16] x, float[B,1,S,S] mask) => (y)
        { y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, "", "", mask) }""",
    ],
    ids=["lengths that are uploaded", "a foreign attention"],
)
def test_an_attention_for_jsep_is_fused_once_and_for_all(text):
    result = fusions.optimize(parse(text), "js")
    assert "MultiHeadAttention" in {node.op_type for node in result.model.graph.node}
    assert not fusions.optimize(result.model, "js").report.rewrites


def test_an_opset_that_is_too_new_is_named():
    result = fusions.optimize(parse("g () => (y) <float k = {2}> { y = Neg(k) }", 99), "cpu")
    assert any("Opset 99 is newer" in note for note in result.report.notes)


def test_without_a_runtime_the_same_is_fused(tmp_path):
    text = """g (float[B,2,S,8] q, float[B,2,8,S] k, float[B,2,S,8] v) => (y) <int64 n = {8}>
        { f = Cast <to = 1> (n)  r = Sqrt(f)  s = MatMul(q, k)  d = Div(s, r)  p = Softmax(d)
          y = MatMul(p, v) }"""
    script = (
        "import sys, json, fusions; sys.modules['onnxruntime'] = None;"
        "print(json.dumps(fusions.optimize(sys.argv[1], 'webgpu').report.after.ops))"
    )
    path = saved(parse(text), tmp_path / "m.onnx")
    printed = subprocess.check_output([sys.executable, "-c", script, path])
    assert json.loads(printed) == fusions.optimize(path, "webgpu").report.after.ops


@pytest.fixture(scope="module")
def silero(tmp_path_factory):
    folder = tmp_path_factory.mktemp("silero")
    line = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "silero-vad"]
    subprocess.run(line, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    return sorted(folder.rglob("*.onnx"))


def speech(model):
    rng = np.random.default_rng(0)
    known = {
        "input": rng.uniform(-0.3, 0.3, (1, 576)).astype(np.float32),
        "sr": np.array(16_000),
        "state": rng.uniform(-0.1, 0.1, (2, 1, 128)).astype(np.float32),
    }
    names = [each.name for each in model.graph.input]
    return (
        [{name: known[name] for name in names}]
        if known.keys() >= set(names)
        else feeds_for(model)[:1]
    )


@pytest.mark.extended
def test_every_file_of_silero_vad_is_right(silero, webgpu):
    assert len(silero) >= 3
    for model in map(onnx.load, silero):
        result, feeds = fusions.optimize(model, "webgpu").model, speech(model)
        wanted = run(webgpu, model, feeds)
        assert_close(wanted, run(webgpu, result, feeds, optimize=True))
        assert_close(wanted, run(webgpu, result, feeds, WEBGPU, optimize=True, lowest_limits=True))


def test_files_of_format_version_1_open(tmp_path, pytester):
    """`stored/` holds what earlier releases wrote for `examples/block.onnxtxt`."""
    report = fusions.Report.from_json((STORED / "report.json").read_bytes())
    old = json.loads((STORED / "report.json").read_bytes())
    assert (old["version"], report.after.ops) == (1, old["after"]["ops"])
    assert [each.nodes for each in report.before.fallbacks] == [
        each["nodes"] for each in old["before"]["fallbacks"]
    ]
    assert fusions.Report.from_json(report.to_json()) == report

    second = fusions.Report.from_json((STORED / "report-2.json").read_bytes())
    assert second.checks and second.conversion is None
    third = fusions.Report.from_json((STORED / "report-3.json").read_bytes())
    assert third.conversion.dtype == "fp16" and third.conversion.costs and third.hints == []

    again = fusions.optimize(STORED / "annotated.onnx", kernels=STORED / "webgpu.json")
    testing.assert_owners(again, BiasGelu="webgpu")
    pinned = fusions.explain(STORED / "pinned.onnx", "webgpu").before.fallbacks
    assert {each.cause for each in pinned} == {"pinned"}

    (pytester.path / "op_counts").mkdir()
    shutil.copy(STORED / "op_counts.json", pytester.path / "op_counts" / "test_old.test_it.json")
    call = f"op_counts_snapshot({str(STORED / 'annotated.onnx')!r})"
    pytester.makepyfile(test_old=f"def test_it(op_counts_snapshot): {call}")
    pytester.runpytest_inprocess().assert_outcomes(passed=1)
