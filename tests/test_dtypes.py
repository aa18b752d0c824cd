"""`--dtype`, judged on the real WebGPU provider, since the CPU hides an overflow of fp16."""

import json

import models
import numpy as np
import onnx
import pytest
from helpers import assert_same, command, feeds_for, parse, run, saved
from onnxruntime.quantization import quantize_dynamic

import fusions
from fusions import testing
from fusions.lossy import rounding
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime.feeds import Sizes

PADDED = [Sizes(3, 12, 0), Sizes(2, 1, 9)]

LOUD = """g (float[N,64] x, float[64,64] Wa, float[64,64] Wb, float[64] Wpos) => (float[N,64] y)
    <float loud = {%s}>
    { a = MatMul(x, Wa)  r = Mul(a, a)  h = Mul(r, loud)  b = MatMul(h, Wb)
      n = LayerNormalization(b, Wpos)  y = Tanh(n) }"""
ANGLES = """g (int64[N] position_ids, float[N,64] x, float[64] Wpos, float[64,64] W)
    => (float[N,64] y) <int64[1] last = {1}>
    { p = Cast <to = 1> (position_ids)  c = Unsqueeze(p, last)  angle = Mul(c, Wpos)
      wave = Sin(angle)  h = MatMul(x, W)  y = Mul(h, wave) }"""
BRANCHES = """g (bool[1] use_cache_branch, float[B,2,S,64] x, float[B,2,past,64] past_key,
      float[64,64] W) => (float[B,2,T,64] y, float[B,2,T,64] present_key)
    { y, present_key = If(use_cache_branch) <
        then_branch = t () => (a, b) { k = MatMul(x, W)
          b = Concat <axis = 2> (past_key, k)  a = Tanh(b) },
        else_branch = e () => (c, d) { d = MatMul(x, W)  c = Tanh(d) }> }"""
LOOP = """g (float[N,64] x, float[64,64] W) => (float[N,64] y)
    <int64 count = {3}, float loud = {300}>
    { y = Loop(count, "", x) <body = b (int64 i, bool go, float[N,64] h) => (bool on, float[N,64] o)
        { on = Identity(go)  m = MatMul(h, W)  o = Mul(m, loud) }> }"""


def error(child, original, result, provider=WEBGPU, feeds=None):
    """The relative error of the first output."""
    feeds = feeds or feeds_for(original, PADDED)
    types = {each.name: each.type.tensor_type.elem_type for each in result.graph.input}
    narrow = [{k: v.astype("f2") if types[k] == 10 else v for k, v in f.items()} for f in feeds]
    runs = zip(run(child, original, feeds), run(child, result, narrow, provider, optimize=True))
    pairs = ([next(iter(each.values())).astype(float) for each in pair] for pair in runs)
    return max(np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs)


def types_of(model):
    return {v.name: v.type.tensor_type.elem_type for v in (*model.graph.input, *model.graph.output)}


@pytest.mark.parametrize(
    "build", [models.encoder, pytest.param(models.tied_decoder, marks=pytest.mark.extended)]
)
@pytest.mark.parametrize(
    ("dtype", "size", "most"),
    [("fp16", 0.56, 0.01), ("q8", 0.4, 0.03), ("q8f16", 0.35, 0.03), ("q4f16", 0.25, 0.4)],
)
def test_a_type_is_smaller_and_close_and_keeps_the_structure(build, dtype, size, most, webgpu):
    exact, result = (fusions.optimize(build(), "webgpu", dtype=each) for each in ("fp32", dtype))
    before, after = exact.report.after, result.report.after
    assert weight_bytes(result.model) < size * weight_bytes(exact.model)
    assert (after.uploads, after.readbacks) == (before.uploads, before.readbacks)
    assert after.nodes <= before.nodes + 6 and not after.hazards
    for provider in (CPU, WEBGPU):
        assert error(webgpu, build(), result.model, provider) < most
    halved = {name for name, each in types_of(result.model).items() if each == 10}
    assert halved == {n for n in types_of(build()) if n[:4] in ("past", "pres") and "16" in dtype}
    assert fusions.Report.from_json(result.report.to_json()) == result.report


def weight_bytes(model):
    return sum(each.ByteSize() for each in model.graph.initializer)


@pytest.mark.parametrize("loud", ["1", "30000", "1e-7"])
def test_activations_that_leave_the_range_keep_fp32(loud, webgpu):
    model = parse(LOUD % loud)
    result = fusions.optimize(model, "webgpu", dtype="fp16")
    assert error(webgpu, model, result.model) < 0.01
    assert weight_bytes(result.model) < 0.55 * weight_bytes(model)
    assert (result.report.after.ops["Cast"] > 2) == (loud != "1")


def test_without_calibration_it_says_that_ranges_are_unknown():
    report = fusions.optimize(parse(LOUD % 1), "webgpu", dtype="fp16", calibration=False).report
    assert report.conversion.calibration is None and "may overflow" in str(report.notes)


def test_an_overflow_fails_the_measurement(webgpu):
    with pytest.raises(fusions.CheckError, match="no longer finite"):
        fusions.optimize(
            parse(LOUD % 30000), "webgpu", dtype="fp16", calibration=False, verify=True
        )


def test_positions_far_past_those_of_the_calibration_stay_exact(webgpu):
    model = parse(ANGLES)
    feeds = [{"position_ids": np.arange(5001, 5009), "x": np.ones((8, 64), np.float32)}]
    assert (
        error(webgpu, model, fusions.optimize(model, "webgpu", dtype="fp16").model, feeds=feeds)
        < 0.01
    )


def test_both_branches_of_a_merged_model_share_a_weight_and_take_the_cache_in_fp16(webgpu):
    model = parse(BRANCHES)
    first = feeds_for(model, PADDED)[:1]
    result = fusions.optimize(model, "webgpu", dtype="fp16", calibration=first)
    assert error(webgpu, model, result.model) < 0.01
    assert weight_bytes(result.model) < 0.55 * weight_bytes(model)
    assert result.report.after.ops["Cast"] <= 4


def test_the_body_of_a_loop_is_not_measured_and_so_keeps_fp32(webgpu):
    result = fusions.optimize(parse(LOOP), "webgpu", dtype="fp16")
    assert error(webgpu, parse(LOOP), result.model) < 0.01


def test_a_model_that_takes_no_made_up_inputs_keeps_computing_in_fp32(webgpu):
    model = parse("""g (float[N] x, float[1237,8] W) => (y) <int64[2] row = {1,1237}>
        { r = Reshape(x, row)  m = MatMul(r, W)  y = Tanh(m) }""")
    result = fusions.optimize(model, "webgpu", dtype="fp16")
    assert "--inputs lifts that" in str(result.report.notes)
    feeds = [{"x": np.full(1237, 1e5, np.float32)}]
    assert error(webgpu, model, result.model, feeds=feeds) < 0.01


def test_tied_weights_are_stored_once_in_any_type(webgpu):
    model = models.tied_decoder()
    table = 512 * 64 * 4
    exact = fusions.optimize(model, "webgpu").model
    assert weight_bytes(exact) < weight_bytes(model) - 0.9 * table
    assert_same(webgpu, model, exact, WEBGPU)
    layers = fusions.optimize(model, "webgpu", dtype="q8").report.conversion.layers
    assert [each.before for each in layers].count(table) == 1


def test_a_projection_that_differs_from_the_table_in_one_number_stays():
    model = models.tied_decoder()
    (head,) = (each for each in model.graph.initializer if each.name == "Wlogits")
    head.raw_data = head.raw_data[:-4] + bytes(4)
    assert weight_bytes(fusions.optimize(model, "webgpu").model) > 0.99 * weight_bytes(model)


@pytest.mark.extended
def test_calibration_is_seeded_and_beats_plain_rounding():
    model = models.tied_decoder()
    first, again, plain = (
        fusions.optimize(model, "cpu", dtype="q4", calibration=each, verify=True)
        for each in (True, True, False)
    )
    assert first.model == again.model and first.report.conversion.calibration == "sampled text"
    (ours,), (usual,) = (each.report.conversion.costs for each in (first, plain))
    assert 0 < ours.kl < 0.85 * usual.kl


@pytest.mark.parametrize("seed", range(5))
def test_feedback_halves_the_error_on_correlated_inputs(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((4000, 24)) @ rng.standard_normal((24, 160))
    inputs += rng.standard_normal(inputs.shape)
    matrix = rng.standard_normal((40, 160)).astype(np.float32)
    feedback = rounding.Feedback.of(inputs.T @ inputs, len(inputs))
    plain, ours = (rounding.rounded(matrix, 4, 32, each, half=True) for each in (None, feedback))
    assert np.array_equal(ours.unpacked(ours.packed(4), ours.scales, 4).values(), ours.values())
    errors = [np.square(inputs @ (each.values() - matrix).T).sum() for each in (plain, ours)]
    assert errors[1] < errors[0] / 2


@pytest.mark.extended
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("build", [models.encoder, models.tied_decoder, models.convolutional])
def test_a_dynamically_quantized_model_moves_to_the_device(build, per_channel, webgpu, tmp_path):
    source = tmp_path / "int8.onnx"
    quantize_dynamic(saved(build(), tmp_path / "fp32.onnx"), source, per_channel=per_channel)
    assert "--dtype q8" in str(fusions.explain(source, "webgpu").before.fallbacks)
    result = fusions.optimize(onnx.load(source), "webgpu", dtype="q8")
    testing.assert_op_counts(result, DynamicQuantizeLinear=0, DequantizeLinear=0)
    assert result.report.after.readbacks == 0
    assert error(webgpu, build(), result.model) < 0.05


@pytest.mark.extended
def test_max_error_names_the_layers_and_writes_nothing(tmp_path):
    source, out = saved(models.tied_decoder(), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    flags = "optimize", source, out, "--ep=cpu", "--dtype=q4"
    failed = command(*flags, "--max-error=1e-6")
    assert failed.returncode == 1 and not out.exists()
    assert "KL divergence" in failed.stderr and "contribute most are those of '/" in failed.stderr
    passed = command(*flags, "--max-error=5", "--report", page := tmp_path / "report.html")
    assert passed.returncode == 0 and "same top token" in passed.stdout
    assert "Size and error by layer" in page.read_text()


@pytest.mark.parametrize(
    ("ep", "options", "cause"),
    [
        ("webgpu", {"dtype": "q5"}, "q5"),
        ("webgpu", {"dtype": "fp16,q4"}, "only for a folder"),
        (None, {"dtype": "q4"}, "needs --ep"),
        ("webgpu", {"max_error": 1}, "needs a --dtype"),
        ("js", {"dtype": "q8"}, "does not suit js: .*1.20"),
    ],
)
def test_what_cannot_be_done_says_why(ep, options, cause):
    with pytest.raises(fusions.OptionError, match=cause):
        fusions.optimize(models.encoder(), ep, **options)


@pytest.mark.extended
def test_a_folder_gets_each_variant_under_its_usual_name(tmp_path):
    (folder := tmp_path / "in" / "onnx").mkdir(parents=True)
    (folder.parent / "config.json").write_text("{}")
    for name in ("model", "model_fp16", "model_int8"):
        saved(models.encoder(layers=1), folder / f"{name}.onnx")
    flags = "--ep=webgpu", "--dtype=fp16,q8,q4f16", "--no-calibration"
    out = tmp_path / "out"
    assert command("optimize", folder.parent, out, *flags).returncode == 0
    sizes = {path.stem[5:]: path.stat().st_size for path in out.glob("onnx/*")}
    assert sorted(sizes, key=sizes.get) == ["_q4f16", "_quantized", "_fp16", "_int8"]
    config = json.loads((out / "config.json").read_text())["transformers.js_config"]
    assert config == {"kv_cache_dtype": {"fp16": "float16", "q4f16": "float16"}}
    held = (folder / "model_fp16.onnx").read_bytes()
    assert command("optimize", folder.parent, folder.parent, *flags).returncode == 2
    assert (folder / "model_fp16.onnx").read_bytes() == held
