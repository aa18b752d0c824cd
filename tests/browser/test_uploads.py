"""On JSEP an upload can overwrite a tensor that queued kernels still use."""

import random

import numpy as np
import pytest
from helpers import ROOT, parse

import fusions
from fusions.errors import RunError
from fusions.probe.case import Case
from fusions.providers.names import JS
from fusions.runtime import session
from fusions.runtime.runner import Setup

pytestmark = pytest.mark.extended

UNARY = ("Neg({})", "Tanh({})", "Abs({})", "Round({})", "Softsign({})", "Reshape({}, same)")
BINARY = ("Sub({}, {})", "Mul({}, {})", "Max({}, {})", "Sum({}, {})")
"""Each has operators that JSEP lacks, and some of those native WebGPU has."""


def tangle(seed):
    """Return a random graph of tensors of one shape."""
    dice, values, lines = random.Random(seed), ["x", "z"], []
    for index in range(dice.randint(5, 12)):
        form = dice.choice(UNARY + BINARY)
        lines.append(f"v{index} = {form.format(*dice.choices([*values[-5:], 'x', 'z'], k=2))}")
        values.append(f"v{index}")
    total = values[-1]
    for index, value in enumerate(dice.sample(values[2:-1], 3)):
        lines.append(f"t{index} = Add({total}, {value})")
        total = f"t{index}"
    tensor, body = f"float[{dice.choice('4N')}, 8]", "\n".join(lines)
    head = f"g ({tensor} x, {tensor} z) => ({tensor} y) <int64[2] same = {{-1, 8}}>"
    return parse(f"{head} {{ {body} y = Neg({total}) }}")


def outcome(runner, original, model):
    feed = dict(zip("xz", np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)))
    wanted = session.run(original.SerializeToString(), Setup(), [feed])[0]["y"]
    got = runner.outcomes(model.SerializeToString(), Setup(JS, keep_device=True), [feed])[0]
    if isinstance(got, RunError):
        return "stops"
    return "right" if np.allclose(got["y"], wanted, atol=1e-3) else "wrong"


def test_the_sample_is_wrong_until_it_is_repaired(runner_of):
    runner = runner_of("onnxruntime-web@1.31")
    model = Case.parse((ROOT / "tests/faults/js/overtaking-upload.onnxtxt").read_text()).model
    result = fusions.optimize(model, "js", skip=["FallbackLowering"])
    assert [each.name for each in result.report.repairs] == ["overtaking-upload"]
    assert [outcome(runner, model, each) for each in (model, result.model)] == ["wrong", "right"]
    assert fusions.optimize(result.model, "js", skip=["FallbackLowering"]).model == result.model


def test_uploads_that_the_runtime_widens(runner_of):
    """It computes the LSTM in fp32, drops the casts after it, and uploads tensors of its own."""
    model = parse("""g (float16[S,B,4] x, float16[1,32,4] Wi, float16[1,32,8] Wr)
        => (float[1,B,8] hidden, float[1,B,8] cell) {
        a = Neg(x)  y, h, c = LSTM <hidden_size = 8> (a, Wi, Wr)
        hidden = Cast <to = 1> (h)  cell = Cast <to = 1> (c) }""")
    runner = runner_of("onnxruntime-web@1.22", in_node=True)
    feeds = [{"x": np.random.default_rng(0).normal(size=(3, 2, 4)).astype(np.float16)}]
    (wanted,) = session.run(model.SerializeToString(), Setup(), feeds)
    both = (model, fusions.optimize(model, "js").model)
    runs = (runner.run(each.SerializeToString(), Setup(JS), feeds) for each in both)
    assert [np.allclose(got["cell"], wanted["cell"], atol=1e-2) for (got,) in runs] == [False, True]


@pytest.mark.parametrize("ep", [None, "cpu", "js", "webgpu"])
def test_no_result_is_wrong(runner_of, ep):
    runner = runner_of("onnxruntime-web@1.31")
    for seed in range(25):
        result = fusions.optimize(model := tangle(f"{ep} {seed}"), ep)
        allowed = ("right", "stops") if ep == "webgpu" else ("right",)
        if result.report.rewrites or ep == "js":
            assert outcome(runner, model, result.model) in allowed, seed
