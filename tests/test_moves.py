"""No pass gives a device a node that it gets wrong, or makes fp16 overflow where it did not."""

import numpy as np
import pytest
from helpers import assert_close, feeds_for, parse, run

import fusions
from fusions.errors import RunError
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime.feeds import Sizes

PARTS = [f"p{index}" for index in range(13)]
HALF = {name: int(np.float16(n).view(np.uint16)) for name, n in {"k": 64, "tiny": 1e-4}.items()}


def filled(shape, value, dtype=np.float16):
    return np.full(shape, value, dtype)


MOVED = {
    "a global pool that adds in fp16": (
        22,
        "g (float16[1,3,96,96] x) => (y) { r = Relu(x)  y = GlobalAveragePool(r) }",
        {"x": filled((1, 3, 96, 96), 11)},
    ),
    "a pool of an empty batch": (
        22,
        "g (float[N,2,4,4] x) => (y) { r = Neg(x)  y = MaxPool <kernel_shape = [2,2]> (r) }",
        {"x": filled((0, 2, 4, 4), 0, np.float32)},
    ),
    "a pool with indices": (
        22,
        "g (float[2,1,5,5] x) => (y, i) { r = Neg(x)  y, i = MaxPool <kernel_shape = [3,3]> (r) }",
        None,
    ),
    "a pool in column order": (
        22,
        """g (float[2,1,5,5] x) => (y)
        { r = Neg(x)  y = MaxPool <kernel_shape = [3,3], storage_order = 1> (r) }""",
        None,
    ),
    "a recurrence with another gate": (
        22,
        """g (float[S,1,3] x, float[1,6,3] W, float[1,6,2] Wr) => (y)
        { r = Neg(x)  y = GRU <hidden_size = 2, activations = ["Softsign", "Tanh"]> (r, W, Wr) }""",
        None,
    ),
    "a Split into many flags": (
        17,
        f"""g (float[3,13] x) => ({", ".join(f"n{each}" for each in PARTS)}) <float z = {{0}}>
        {{ b = Less(x, z)  {", ".join(PARTS)} = Split <axis = 1> (b)
           {" ".join(f"n{each} = Where({each}, x, z)" for each in PARTS)} }}""",
        None,
    ),
    "a Pad at the ends of a pointwise Conv": (
        17,
        """g (float[2,3,4,4] x, float[5,3,1,1] W) => (y) <int64[8] p = {0,0,0,0,0,0,2,1}>
        { s = Pad(x, p)  y = Conv(s, W) }""",
        None,
    ),
    "a LogSoftmax of no rows": (
        17,
        "g (float[N,5] x) => (y) { a = Tanh(x)  b = LogSoftmax(a)  y = Tanh(b) }",
        {"x": filled((0, 5), 0, np.float32)},
    ),
    "a maximum of no flags": (
        20,
        """g (float[N,5] x) => (y) <float z = {0}, int64[1] axes = {1}>
        { b = Less(x, z)  any = ReduceMax(b, axes)  y = Where(any, x, z) }""",
        {"x": filled((0, 5), 0, np.float32)},
    ),
    "an fp16 Sum whose start is too large": (
        17,
        "g (float16[4] x, float16[4] u) => (y) { n = Neg(u)  s = Sum(x, x, n)  y = Abs(s) }",
        {"x": filled(4, 50_000), "u": filled(4, 45_000)},
    ),
    "an fp16 factor after a bias that cancels": (
        17,
        f"""g (float16[N,2] x) => (y)
        <float16[2,2] w = {{15360,0,0,15360}}, float16[2] b = {{58368,58368}},
         float16 k = {{{HALF["k"]}}}> {{ m = MatMul(x, w)  a = Add(m, b)  y = Mul(a, k) }}""",
        {"x": filled((3, 2), 1100)},
    ),
    "a tiny fp16 factor before weights": (
        17,
        f"""g (float16[N,8] x, float16[8,8] W) => (y) <float16 tiny = {{{HALF["tiny"]}}}>
        {{ s = Mul(x, tiny)  y = MatMul(s, W) }}""",
        {"x": filled((3, 8), 9000)},
    ),
    **{
        f"an fp16 skip norm of zeros at epsilon {epsilon}": (
            17,
            f"""g (float16[B,S,8] x, float16[B,S,8] u, float[8] Wg) => (y)
            {{ t = Add(x, u)  f = Cast <to = 1> (t)
               n = LayerNormalization <epsilon = {epsilon}> (f, Wg)  y = Cast <to = 10> (n) }}""",
            {"x": filled((1, 3, 8), 0), "u": filled((1, 3, 8), 0)},
        )
        for epsilon in ("1e-12", "1e-10", "1e-8", "1e-5")
    },
    "a Resize whose length rounds otherwise in onnx": (
        18,
        """g (float[1,1,30,10] x) => (y) <float[4] by = {1,1,0.9,0.7}>
        { r = Resize <mode = "linear"> (x, "", by)  y = Shape(r) }""",
        None,
    ),
    "a ConvTranspose that pads itself": (
        18,
        """g (float[1,2,7] x, float[2,2,4] W) => (y) { r = ConvTranspose
        <strides = [4], output_padding = [2], auto_pad = "SAME_LOWER"> (x, W)  y = Shape(r) }""",
        None,
    ),
}


@pytest.mark.parametrize("provider", [CPU, WEBGPU])
@pytest.mark.parametrize("name", MOVED)
def test_the_result_is_right(name, provider, request):
    child = request.getfixturevalue("webgpu" if provider == WEBGPU else "child")
    opset, text, feed = MOVED[name]
    model = parse(text, opset)
    feeds = [feed] if feed else feeds_for(model)
    result = fusions.optimize(model, "webgpu").model
    got = run(child, result, feeds, provider, optimize=True, lowest_limits=True)
    assert_close(run(child, model, feeds), got)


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
    assert "Pow" not in result.report.after.ops
    feeds = [{k: each * np.float16(5000) for k, each in feed.items()} for feed in feeds_for(model)]
    got = run(webgpu, result.model, feeds, WEBGPU, optimize=True)
    assert_close(run(webgpu, model, feeds), got)


def test_fused_fp16_activations_and_attention_do_not_overflow(webgpu):
    model = parse("""g (float16[B,2,S,8] q, float16[B,2,8,S] k, float16[B,2,S,8] x)
        => (float16[B,2,S,8] y, float16[B,2,S,8] silu) <float16 c = {7168}> {
        a = Mul(q, c)  b = Mul(k, c)  s = MatMul(a, b)  p = Softmax(s)  y = MatMul(p, x)
        g = Sigmoid(q)  silu = Mul(q, g) }""")
    result = fusions.optimize(model, "webgpu", runtime="onnxruntime@1.32")
    assert {"MultiHeadAttention", "QuickGelu"} <= result.report.after.ops.keys()
    feeds = [
        feed | {name: feed[name] * np.float16(256) for name in "qk"} for feed in feeds_for(model)
    ]
    got = run(webgpu, result.model, feeds, WEBGPU, optimize=True)
    assert_close(run(webgpu, model, feeds), got)


ATTENTION = """g (float[B,4,S,8] q, float[B,4,8,T] k, float[B,4,T,8] v) => (y)
    { s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
LONG_CACHE = {"B": 1, "S": 1, "T": 1_100_000}
PRE_NORM = """g (float[%s,64] x, float[%s,64] u, float[64] Wg) => (y)
    { t = Add(x, u)  n = LayerNormalization(t, Wg)  y = Mul(n, t) }"""
AREA = """g (float[1,side,side] x) => (y) <int64 one = {1}, int64 two = {2}> { s = Shape(x)
    h = Gather(s, one)  w = Gather(s, two)  n = Sub(h, w)  f = Cast <to = 1> (n)  y = Add(x, f) }"""


@pytest.mark.parametrize("provider", [CPU, WEBGPU])
@pytest.mark.parametrize(
    ("text", "lengths", "cause"),
    [
        (ATTENTION, LONG_CACHE, "over 128 MiB; --binding-limit"),
        (PRE_NORM % ("B,S", "B,S"), {"B": 300, "S": 1800}, "skip norm"),
    ],
)
def test_what_is_not_proven_stops_the_run_and_says_why(text, lengths, cause, provider, request):
    child = request.getfixturevalue("webgpu" if provider == WEBGPU else "child")
    result = fusions.optimize(parse(text), "webgpu")
    assert any(cause in each for each in result.report.checks)
    assert not result.report.after.readbacks + result.report.after.uploads
    feeds = feeds_for(parse(text), [Sizes(named=lengths)])
    with pytest.raises(RunError, match=cause):
        run(child, result.model, feeds, provider, optimize=True)


def test_the_flag_raises_the_limit(child):
    result = fusions.optimize(parse(ATTENTION), "webgpu", binding_limit=256)
    feeds = feeds_for(parse(ATTENTION), [Sizes(named=LONG_CACHE)])
    assert_close(run(child, parse(ATTENTION), feeds), run(child, result.model, feeds))


@pytest.mark.parametrize(
    ("text", "ep", "lengths", "cause"),
    [
        (PRE_NORM % ("B,S", "B,S"), "cpu", {"B": 300, "S": 300}, "on a GPU a skip norm has"),
        (ATTENTION, "webgpu", {"B": 0, "S": 3, "T": 3}, "on a GPU an attention has no tokens"),
    ],
)
def test_some_checks_stop_only_a_gpu(text, ep, lengths, cause, webgpu):
    model = parse(text)
    result, feeds = fusions.optimize(model, ep), feeds_for(model, [Sizes(named=lengths)])
    assert_close(run(webgpu, model, feeds), run(webgpu, result.model, feeds, optimize=True))
    with pytest.raises(RunError, match=cause):
        run(webgpu, result.model, feeds, WEBGPU, optimize=True)


def test_fixed_sizes_past_the_limit_are_not_fused():
    result = fusions.optimize(parse(PRE_NORM % ("1,600000", "1,600000")), "webgpu")
    assert "SkipLayerNormalization" not in result.report.after.ops and not result.report.checks


def test_images_keep_a_form_without_a_limit():
    text = """g (float[B,64,H,W] image, float[64] Wg) => (y) <int64[3] rows = {0,64,-1}>
        { f = Reshape(image, rows)  x = Transpose <perm = [0,2,1]> (f)  u = Tanh(x)
          t = Add(x, u)  n = LayerNormalization(t, Wg)  y = Mul(n, t) }"""
    result = fusions.optimize(parse(text), "webgpu")
    assert "SkipLayerNormalization" not in result.report.after.ops and not result.report.checks


def test_axes_of_one_name_that_differ_are_right_or_stop(child):
    feeds = [{"x": filled((1, 3, 5), 1, np.float32)}]
    assert_close(
        run(child, parse(AREA), feeds),
        run(child, fusions.optimize(parse(AREA), "cpu").model, feeds),
    )
    model = parse(PRE_NORM % ("B,S", "B,S"))
    feeds = [{"x": filled((2, 1, 64), 1, np.float32), "u": filled((2, 3, 64), 2, np.float32)}]
    with pytest.raises(RunError, match="differ in length; --ignore-dim-names"):
        run(child, fusions.optimize(model, "cpu").model, feeds)
    for result in (fusions.optimize(model, "cpu", ignore_dim_names=True), fusions.optimize(model)):
        assert_close(run(child, model, feeds), run(child, result.model, feeds))


@pytest.mark.parametrize("name", ["None", "-1", "*", "unk", "dynamic", "?"])
def test_a_placeholder_names_nothing(name):
    model = parse("g (float[a,3,a] x, float[a] u) => (y, z) { y = Neg(x)  z = Neg(u) }")
    for dim in (dim for each in model.graph.input for dim in each.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = name
    x, u = fusions.optimize(model, input_shapes={"x": [2, 3, 5]}).model.graph.input
    assert [dim.dim_value for dim in x.type.tensor_type.shape.dim] == [2, 3, 5]
    assert u.type.tensor_type.shape.dim[0].dim_param == name
