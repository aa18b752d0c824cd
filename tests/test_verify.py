import os
import re
import signal

import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from conftest import unavailable
from helpers import command, parse, saved
from mutations import pick

import fusions
from fusions import op, var
from fusions.runtime.child import Child
from fusions.runtime.compare import difference
from fusions.runtime.feeds import USUAL, make_feed
from fusions.runtime.local import Local
from fusions.runtime.places import Place
from fusions.runtime.runner import Setup
from fusions.runtime.verify import Verifier

x = var()


def unary(name):
    return parse(f"g (float[N,4] x) => (float[N,4] y) {{ y = {name}(x) }}")


def test_made_up_inputs_are_sensible():
    feeds = [make_feed(ir.from_proto(models.decoder()), sizes) for sizes in USUAL]
    for feed in feeds:
        assert 0 <= feed["input_ids"].min() <= feed["input_ids"].max() < 50
        assert (
            feed["attention_mask"].shape[1]
            == feed["input_ids"].shape[1] + feed["past_l0k"].shape[2]
        )
    assert any(
        feed["input_ids"].shape[1] > 32 and not feed["attention_mask"][1, 0] for feed in feeds
    )
    assert any(feed["past_l0k"].size == 0 for feed in feeds)


@pytest.mark.parametrize(
    ("want", "got", "same"),
    [
        (np.float32([1, 100]), np.float32([1.0005, 100]), True),
        (np.float32([1, -1e4]), np.float32([-1, -1e4]), False),
        (np.float32([1e-7, 2e-7]), np.float32([-1e-7, -2e-7]), False),
        (np.float32([1, 2]), np.float32([1.01, 2]), False),
        (np.float16([1, 2]), np.float16([1.01, 2]), True),
        (np.float32([1, -3e38]), np.float32([5, -3e38]), False),
        (np.float32([np.nan, np.inf]), np.float32([np.nan, np.inf]), True),
        (np.float32([np.nan]), np.float32([0]), False),
        (np.int64([2**60]), np.int64([2**60 + 1]), False),
        (np.float32([1]), np.float32([[1]]), False),
        ([{1: 0.5}], [{1: 0.7}], False),
    ],
)
def test_what_counts_as_the_same(want, got, same):
    assert (difference(want, got)[1] is None) == same


def test_the_command(tmp_path):
    a, b = saved(unary("Abs"), tmp_path / "a.onnx"), saved(unary("Relu"), tmp_path / "b.onnx")
    assert re.match(
        r"Verified on cpu \(onnxruntime .*\) with 4 sets", command("verify", a, a).stdout
    )
    differing = command("verify", a, b)
    assert differing.returncode == 1 and "output 'y' has a relative error" in differing.stderr
    np.savez(tmp_path / "positive.npz", x=np.ones((2, 4), np.float32))
    assert command("verify", a, b, "--inputs", tmp_path / "positive.npz").returncode == 0


@pytest.mark.parametrize(
    "text",
    [
        "y = Unheard(x)",
        "y = RandomNormalLike(x)",
        "s = Constant <value_ints = [7,13]> ()  y = Reshape(x, s)",
    ],
)
def test_an_original_that_gives_nothing_to_compare_is_never_a_success(text):
    model = parse(f"g (float[N,4] x) => (y) {{ {text} }}")
    with pytest.raises(fusions.RunError, match="nothing was verified"):
        fusions.optimize(model, "cpu", verify=True)


def test_a_mismatch_names_the_pass_and_the_nodes():
    @fusions.rule(op.Mul(op.Softmax(x, ...), var()) | op.Sqrt(x))
    def careless(m):
        return m[x]

    pipeline = (
        fusions.Pipeline()
        .add(careless, before="LayerNormFusion")
        .remove("LayerNormFusion", "RmsNormFusion")
    )
    with pytest.raises(fusions.CheckError, match=r"Careless is applied to '/l0x_s/Sqrt'"):
        fusions.optimize(models.encoder(), "cpu", pipeline=pipeline, verify=True)


def test_on_webgpu_it_sees_the_flash_kernels_fault(webgpu):
    assert (
        "Verified on webgpu"
        in fusions.optimize(models.decoder(), "webgpu", verify=True).report.notes[-1]
    )
    flash = fusions.optimize(
        models.encoder(), "webgpu", adapter="nvidia", runtime="onnxruntime@1.32"
    ).model
    verdict = fusions.verify(models.encoder(), flash, "webgpu")
    if verdict:
        unavailable("this adapter's flash kernel is right")
    assert "[3, 40]" in verdict.summary


def test_inputs_on_which_the_original_is_wrong_there_are_set_aside(webgpu):
    flash = parse("""g (float[B,sequence,16] x) => (float[B,sequence,16] y)
        { y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x) }""")
    verdict = fusions.verify(flash, flash, "webgpu")
    if "4 sets" in verdict.summary and verdict.error < 1e-3:
        unavailable("this adapter's flash kernel is right")
    assert verdict and "3 sets" in verdict.summary and "Not compared: 1 more" in verdict.summary


def test_a_crash_is_an_error_and_the_next_call_works():
    with Child() as child:
        with pytest.raises(fusions.RunError, match="crashed"):
            child(os.kill, child(os.getpid), signal.SIGSEGV)
        assert child(abs, -1) == 1


def spoilt(result, rng):
    """Scale, swap or zero some columns of one matrix."""
    model = onnx.ModelProto()
    model.CopyFrom(result)
    tensor = pick(
        rng, [t for t in model.graph.initializer if t.data_type == 1 and len(t.dims) == 2]
    )
    content = onnx.numpy_helper.to_array(tensor).copy()
    change = pick(rng, ["scale", "swap", "zero"])
    if change == "scale":
        content[..., ::2] *= 1.2
    elif change == "swap":
        content[..., :8] = content[..., 7::-1]
    else:
        content[..., rng.integers(8) :: 8] = 0
    tensor.CopyFrom(onnx.numpy_helper.from_array(content, tensor.name))
    return model


@pytest.mark.parametrize("build", [models.encoder, models.decoder])
def test_small_mutations_of_a_result_are_caught(build):
    model = build()
    result = fusions.optimize(model, "cpu").model
    with Local() as runner, Verifier(model, result, Place(runner, Setup())) as verifier:
        assert verifier.compare(result)
        for seed in range(25):
            assert not verifier.compare(spoilt(result, np.random.default_rng(seed))), seed


def test_an_unrelated_fp16_tensor_loosens_nothing():
    text = """g (float[N,4] x) => (y) <float16[2] unused = {{1, 2}}, float k = {{{}}}>
        {{ y = Mul(x, k) }}"""
    assert not fusions.verify(parse(text.format(2.0)), parse(text.format(2.03)))


@pytest.mark.parametrize(
    "body",
    ["z = Sub(x, x)  y = Div(z, z)", "n = Constant <value_ints = [0]> ()  y = Slice(x, n, n)"],
)
def test_outputs_that_say_nothing_verify_nothing(body):
    model = parse(f"g (float[N,4] x) => (y) {{ {body} }}")
    with pytest.raises(fusions.RunError, match="nothing was verified"):
        fusions.verify(model, model)


def test_the_first_node_that_the_provider_gets_wrong_is_named_and_written(webgpu, tmp_path):
    text = """g (float[N,8] x) => (y)
        <int64[1] s = {5}, int64[1] e = {2}, int64[1] axis = {1}, int64[1] step = {-1}>
        { a = Tanh(x)  [faulty] c = Slice(a, s, e, axis, step)  y = Relu(c) }"""
    original, result = saved(parse(text), tmp_path / "a.onnx"), tmp_path / "b.onnx"
    assert "Repaired faulty" in command("optimize", original, result, "--ep", "webgpu").stdout
    fault = tmp_path / "fault.onnx"
    done = command("verify", original, result, "--ep", "webgpu", "--write-fault", fault)
    assert done.returncode == 0
    assert "goes wrong is 'faulty' (Slice)" in " ".join(done.stdout.split())
    assert [node.op_type for node in onnx.load(fault).graph.node] == ["Slice"]
