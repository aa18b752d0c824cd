"""For each kernel hazard, a model that has it."""

from typing import NamedTuple


class Case(NamedTuple):
    text: str
    truth: str | None = None
    """A model that gives the right values on the CPU, where the case itself does not."""
    opset: int = 17


def _graph(inputs, body, outputs="y"):
    return f"g ({inputs}) => ({outputs}) {{ {body} }}"


_MHA = "com.microsoft.MultiHeadAttention <num_heads = 2"
_GQA = "com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2"
_SKIP = "com.microsoft.SkipLayerNormalization"
_X, _LONG = "float[2,4,16] x", "float[1,40,16] x"
_LENGTHS = "n = Constant <value = int32[1] {3}> () t = Constant <value = int32 {4}> ()"
_ROTARY = "float[1,1,32] x, float[1,2,3,16] k, float[32,8] c, float[32,8] s"
_TABLES = "float[2,2,4,8] x, float[1,4,4] c, float[1,4,4] s"
_PAST = f"{_X}, float[2,2,3,8] k"
_NARROW = f"{_X}, float[2,1,16] u, float[16] g"

CASES = {
    "flash-long-query": Case(_graph(_LONG, f"y = {_MHA}> (x, x, x)")),
    "qk-output-under-capture": Case(
        f"""g ({_LONG}) => (float[1,40,16] y) <float[1,2,40,40] qk>
        {{ y, "", "", qk = {_MHA}> (x, x, x) }}"""
    ),
    "odd-heads-under-capture": Case(
        _graph("float[1,4,12] x", f"y = {_MHA}> (x, x, x)", "float[1,4,12] y")
    ),
    "output-view-under-capture": Case(_graph(_X, "n = Neg(x) y = Flatten(n)", "float[2,64] y")),
    "idle-reduction-under-capture": Case(
        _graph(_X, "r = ReduceSum <noop_with_empty_axes = 1> (x) y = Neg(r)", "float[2,4,16] y")
    ),
    "control-flow-under-capture": Case(
        _graph(
            f"{_X}, bool c",
            "y = If <then_branch = t () => (a) { a = Neg(x) },"
            " else_branch = e () => (b) { b = Abs(x) }> (c)",
            "float[2,4,16] y",
        )
    ),
    "oversized-tensor": Case(
        _graph("float[34,1024,1024] x, float[1024] g", f"y = {_SKIP}(x, x, g)")
    ),
    "key-padding-mask": Case(_graph(f"{_X}, int32[2,4] mask", f'y = {_MHA}> (x, x, x, "", mask)')),
    "packed-qkv": Case(_graph("float[2,4,2,3,8] x", f"y = {_MHA}> (x)")),
    "unequal-split-heads": Case(_graph(f"{_PAST}, float[2,2,3,4] v", f"y = {_MHA}> (x, k, v)")),
    "past-without-present": Case(
        _graph(_PAST, f'y = {_MHA}> (x, x, x, "", "", "", k, k)'),
        _graph(_PAST, f'y, a, b = {_MHA}> (x, x, x, "", "", "", k, k)'),
    ),
    "present-of-odd-heads": Case(
        _graph("float[2,4,12] x", f"y, k, v = {_MHA}> (x, x, x)", "y, k, v")
    ),
    "bias-without-rows": Case(
        _graph(f"{_X}, float[2,1,1,4] b", f'y = {_MHA}> (x, x, x, "", "", b)')
    ),
    "broadcast-bias": Case(_graph(f"{_X}, float[2,1,4,4] b", f'y = {_MHA}> (x, x, x, "", "", b)')),
    "bias-of-one-token": Case(_graph("float[2,1,16] x, float[48] b", f"y = {_MHA}> (x, x, x, b)")),
    "unidirectional": Case(_graph(_X, f"y = {_MHA}, unidirectional = 1> (x, x, x)")),
    "attention-without-bias": Case(
        _graph(f"{_X}, float[16,48] w", "y = com.microsoft.Attention <num_heads = 2> (x, w)")
    ),
    "softcap": Case(
        _graph(
            "float[1,4,16] x",
            f'{_LENGTHS} y, a, b = {_GQA}, softcap = 0.5> (x, x, x, "", "", n, t)',
        )
    ),
    "position-ids": Case(
        _graph(
            _ROTARY,
            f"{_LENGTHS} p = Constant <value = int64[1,1] {{20}}> ()"
            f" y, a, b = {_GQA}, do_rotary = 1> (x, x, x, k, k, n, t, c, s, p)",
        )
    ),
    "skip-without-rows": Case(
        _graph(_NARROW, f"y = {_SKIP}(x, u, g)"),
        _graph(_NARROW, "s = Add(x, u) y = LayerNormalization(s, g)"),
    ),
    "skip-without-batch": Case(
        _graph(f"{_X}, float[1,4,16] u, float[16] g", f"y = {_SKIP}(x, u, g)")
    ),
    "skip-rms-bias": Case(
        _graph(
            f"{_X}, float[16] g", "y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, g, g)"
        )
    ),
    "skip-bias-without-beta": Case(_graph(f"{_X}, float[16] g", f'y = {_SKIP}(x, x, g, "", g)')),
    "split-without-sizes": Case(
        _graph(
            "float[2,S] u", "x = Concat <axis = 1> (u, u) a, b = Split <axis = 1> (x) y = Sub(a, u)"
        )
    ),
    "fractional-scale": Case(_graph(_X, f"y = {_MHA}, scale = 0.9> (x, x, x)")),
    "slice-axes-out-of-order": Case(
        _graph(
            _X,
            "a = Constant <value = int64[3] {2,1,0}> () e = Constant <value = int64[3] {8,3,1}> ()"
            " z = Sub(a, a) y = Slice(x, z, e, a)",
        )
    ),
    "skip-statistics": Case(_graph(f"{_X}, float[16] g", f"y, m, d = {_SKIP}(x, x, g)", "y, m, d")),
    "rotary-shared-table": Case(
        _graph(_TABLES, "y = RotaryEmbedding(x, c, s)"),
        _graph(
            _TABLES,
            "d = Concat <axis = 0> (c, c) t = Concat <axis = 0> (s, s)"
            " y = RotaryEmbedding(x, d, t)",
        ),
        opset=23,
    ),
    "fused-conv-addend": Case(
        _graph(
            "float[1,4,3,3] x, float[4,4,1,1] w, float[4] b",
            'y = com.microsoft.FusedConv <activation = "Relu"> (x, w, b, x)',
        )
    ),
    "conv-rank": Case(
        _graph("float[1,4,3,3,3] x, float[4,2,1,1,1] w", "y = Conv <group = 2> (x, w)")
    ),
    "max-pool-indices": Case(
        _graph("float[1,4,4,4] x", "y, i = MaxPool <kernel_shape = [2,2]> (x)", "y, i")
    ),
    "group-index": Case(
        _graph(
            "float[2,32] x, uint8[4,2,8] Wq, float[8] Wpos, int32[32] Wg",
            "y = com.microsoft.MatMulNBits <K = 32, N = 4, bits = 4, block_size = 16>"
            ' (x, Wq, Wpos, "", Wg)',
        )
    ),
}
