"""Each hazard is reproduced on the real provider. A failure may mean that a release fixed one."""

import numpy as np
import pytest
from conftest import unavailable
from fusions.providers.hazards import HAZARDS
from hazard_cases import CASES
from helpers import assert_close, assert_same, feeds_for, parse, run

import fusions
from fusions.errors import RunError
from fusions.providers.names import WEBGPU


@pytest.mark.parametrize("hazard", HAZARDS, ids=lambda each: each.name)
def test_explain_reports_it(hazard):
    case = CASES[hazard.name]
    ep, capture = "webgpu" if WEBGPU in hazard.providers else "js", "capture" in hazard.name
    report = fusions.explain(parse(case.text, case.opset), ep, graph_capture=capture)
    assert hazard.name in [each.name for each in report.before.hazards]


@pytest.mark.parametrize(
    "hazard", [h for h in HAZARDS if WEBGPU in h.providers], ids=lambda h: h.name
)
def test_webgpu_still_has_it(hazard, webgpu):
    case = CASES[hazard.name]
    model = parse(case.text, case.opset)
    feeds, capture = feeds_for(model)[:2], "capture" in hazard.name
    if not hazard.silent:
        with pytest.raises(RunError):
            run(webgpu, model, feeds, WEBGPU, graph_capture=capture)
        return
    wanted, got = (
        run(webgpu, parse(case.truth or case.text, case.opset), feeds),
        run(webgpu, model, feeds, WEBGPU, graph_capture=capture),
    )
    with pytest.raises(AssertionError):
        assert_close(wanted, got, 1e-3)
        if "adapter" in hazard.effect:
            unavailable("this adapter does not have the fault")


_UPCAST = """g (float16[B,S,64] x, float16[B,S,64] u, float16[64] Wpos) => (float16[B,S,64] y)
    <float two = {2}, float eps = {1e-6}> {
    t = %s(x, u)  f = Cast <to = 1> (t)  %s  p = Pow(d, two)  v = ReduceMean <axes = [-1]> (p)
    e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)  h = Cast <to = 10> (n)  y = Mul(h, Wpos) }"""
_CENTRE = "m = ReduceMean <axes = [-1]> (f)  d = Sub(f, m)"


@pytest.mark.parametrize("join", ["Add", "Max"])
@pytest.mark.parametrize("centre", [_CENTRE, "d = Identity(f)"], ids=["layer", "rms"])
def test_a_fused_fp16_norm_does_not_overflow(join, centre, webgpu):
    model = parse(_UPCAST % (join, centre))
    result = fusions.optimize(model, "webgpu")
    assert "Cast" not in result.report.after.ops and "Pow" not in result.report.after.ops
    feeds = [
        {name: each * np.float16(5000) for name, each in feed.items()} for feed in feeds_for(model)
    ]
    assert_same(webgpu, model, result.model, WEBGPU, feeds)


def test_fused_fp16_activations_and_attention_do_not_overflow(webgpu):
    model = parse("""g (float16[B,2,S,8] q, float16[B,2,8,S] k, float16[B,2,S,8] x)
        => (float16[B,2,S,8] y, float16[B,2,S,8] silu) <float16 c = {7168}> {
        a = Mul(q, c)  b = Mul(k, c)  s = MatMul(a, b)  p = Softmax(s)  y = MatMul(p, x)
        g = Sigmoid(q)  silu = Mul(q, g) }""")
    result = fusions.optimize(model, "webgpu")
    assert {"MultiHeadAttention", "QuickGelu"} <= result.report.after.ops.keys()
    feeds = [
        feed | {name: feed[name] * np.float16(256) for name in "qk"} for feed in feeds_for(model)
    ]
    assert_same(webgpu, model, result.model, WEBGPU, feeds)
