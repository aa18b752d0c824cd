import os
import signal

import models
import numpy as np
import onnx_ir as ir
import pytest
from conftest import unavailable
from helpers import command, parse, saved

import fusions
from fusions import op, var
from fusions.runtime.child import Child
from fusions.runtime.compare import difference
from fusions.runtime.feeds import USUAL, make_feed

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
        (np.float32([1, 100]), np.float32([1.01, 100]), True),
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
    assert "Verified on cpu with 4 sets" in command("verify", a, a).stdout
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
    flash = fusions.optimize(models.encoder(), "webgpu", adapter="nvidia").model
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
