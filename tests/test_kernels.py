import contextlib

import numpy as np
import pytest
from helpers import command, parse, saved

import fusions
from fusions.providers.diff import Gap, diff, standard_table
from fusions.providers.kernels import Kernel, KernelTable
from fusions.providers.names import CPU, CUDA, JS, WEBGPU
from fusions.providers.profiles import PROFILES
from fusions.providers.table_files import read_table
from fusions.runtime import trace
from fusions.runtime.capture import kernel_table
from fusions.runtime.runner import Setup

DOCUMENT = """## Operators implemented by CUDAExecutionProvider

| Op Name | Parameters | OpSet Version | Types Supported |
|---------|------------|---------------|-----------------|
|**Operator Domain:** *ai.onnx*||||
|AveragePool|*in* X:**T**<br> *out* Y:**T**|11+|**T** = tensor(float), tensor(float16)|
|||[7, 9]|**T** = tensor(float)|
|Gather|*in* data:**T**|13+|**T** = tensor(float), tensor(int64)<br/> **Tind** = tensor(int64)|
|Shape|*in* data:**T**|21+|**T** = tensor(float)<br/> **T1** = tensor(int64)|
|**Operator Domain:** *com.microsoft*||||
|Gelu|*in* X:**T**|1+|**T** = tensor(float)|
"""
WEB_DOCUMENT = """| Operator | Opset |
|---|---|
| Abs | ai.onnx(6-12,13+) | |
| Gelu | ai.onnx(20+); com.microsoft(1+) | |
"""


def shipped(provider):
    return PROFILES[provider].at(PROFILES[provider].releases[-1]).whole_table()


def causes(text, opset=17, ep="webgpu", **options):
    report = fusions.explain(parse(text, opset), ep, **options)
    return {each.op: (each.cause, each.detail) for each in report.before.fallbacks}


def test_the_shipped_cpu_table_is_the_runtimes():
    captured = kernel_table(CPU)
    if captured.source != shipped(CPU).source:
        pytest.skip(f"the table is from {shipped(CPU).source}")
    assert captured.kernels == shipped(CPU).kernels


def test_the_shipped_webgpu_table_is_the_runtimes(webgpu):
    captured = webgpu(kernel_table, WEBGPU)
    if captured.source != shipped(WEBGPU).source:
        pytest.skip(f"the table is from {shipped(WEBGPU).source}")
    assert captured.kernels == shipped(WEBGPU).kernels


@pytest.mark.parametrize("int64", [False, True])
def test_int64_placement_is_the_runtimes(int64, webgpu, plugin_runtime, tmp_path):
    calls = [
        f"{op}(x, x)"
        for op in (
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Min",
            "Max",
            "Equal",
            "Less",
            "Greater",
            "LessOrEqual",
            "GreaterOrEqual",
            "Gather",
            "Pow",
        )
    ]
    calls += [
        f"{op}(x, s)" for op in ("Reshape", "Expand", "Tile", "Unsqueeze", "Squeeze", "ReduceSum")
    ]
    calls += [
        "Clip(x, k, k)",
        "Range(k, k, k)",
        "Where(c, x, x)",
        "Cast <to = 1> (x)",
        "Concat <axis = 0> (x, x)",
    ]
    calls += [
        "Slice(x, s, s)",
        "Transpose(x)",
        "CumSum(x, k)",
        "Shape(x)",
        *("Neg(x)", "Abs(x)", "Sign(x)"),
        "Flatten(x)",
        "Identity(x)",
    ]
    assert {call.split("(")[0].split()[0] for call in calls} >= PROFILES[WEBGPU].int64_ops
    body = "\n".join(f"[n{i}] y{i} = {call}" for i, call in enumerate(calls))
    outputs = ", ".join(f"y{i}" for i in range(len(calls)))
    model = parse(f"g (int64[N] x, int64[1] s, int64 k, bool[N] c) => ({outputs}) {{ {body} }}")
    report = fusions.explain(
        model, "webgpu", all_nodes=True, enable_int64=int64, runtime=plugin_runtime
    )
    real = webgpu(
        trace.assignment, saved(model, tmp_path / "m.onnx"), Setup(WEBGPU, enable_int64=int64)
    )
    assert {node.name: node.owner for node in report.nodes} == real.owners
    assert (report.before.uploads, report.before.readbacks) == (real.uploads, real.readbacks)


def test_each_fallback_has_its_cause():
    found = causes(
        """g (float[N,4] x, int64[N] i, double[N] d, float[1,N,8] t,
        float[8,24] w, float[24] b, int32[1] m)
        => (a, e, f, g, h, j) <int64 z = {0}> { a = IsNaN(x)  e = Sin(x)  f = Neg(d)  g = Add(i, i)
        h = com.microsoft.Attention <num_heads = 2> (t, w, b, m)
        s = Shape(x)  j = Gather(s, z) }""",
        opset=22,
    )
    assert {op: cause for op, (cause, _) in found.items()} == {
        "IsNaN": "no kernel",
        "Sin": "version",
        "Neg": "type",
        "Add": "needs enableInt64",
        "Attention": "veto",
        "Gather": "shape arithmetic",
    }
    assert "7+ (matches only 7)" in found["Sin"][1] and "double" in found["Neg"][1]


def test_copies_come_worst_first_and_needless_ones_are_marked():
    text = """g (float[N,4] x, float[N,400] u) => (s, y) { b = Less(x, x)  s = Shape(b)
        t = Tanh(u)  n = IsNaN(t)  y = Not(n) }"""
    copies = fusions.explain(parse(text), "webgpu").before.copies
    assert [(c.direction, c.op, c.shape_only) for c in copies[:3]] == [
        ("readback", "IsNaN", False),
        ("readback", "Shape", True),
        ("upload", "IsNaN", False),
    ]


@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_document_gives_cuda_exact_placement(save, tmp_path):
    (tmp_path / "k.md").write_bytes(save(DOCUMENT).encode())
    found = causes(
        """g (float[N,1,4] x) => (p, n) <int64 z = {0}> {
        p = AveragePool <kernel_shape = [2]> (x)  s = Shape(x)  n = Gather(s, z) }""",
        opset=21,
        ep="cuda",
        kernels=tmp_path / "k.md",
    )
    assert found["AveragePool"] == (
        "version",
        "version 19 is outside the registered 7-9, 11+ (matches only 11)",
    )
    assert found["Gather"][0] == "shape arithmetic" and "Shape" not in found


def test_the_runtimes_own_document(ort_suite):
    table = read_table(ort_suite / "OperatorKernels.md", CUDA)
    assert len(table.by_op) > 200 and ("com.microsoft", "BiasGelu") in table.by_op


def test_the_web_document_borrows_types(tmp_path):
    (tmp_path / "w.md").write_text(WEB_DOCUMENT)
    table = read_table(tmp_path / "w.md")
    assert (table.provider, [k.versions for k in table.by_op["", "Abs"]]) == (JS, ["6-12", "13+"])
    assert table.by_op["com.microsoft", "Gelu"][0].types == {"T": {"float", "float16"}}
    assert "onnxruntime-web" in shipped(JS).source


def test_diff_sorts_gaps_into_kinds():
    def table(*rows):
        return KernelTable(
            "P", {}, [Kernel(d, op, a, b, {"T": frozenset(t.split())}) for d, op, a, b, t in rows]
        )

    ours = table(
        ("", "Sin", 7, None, "float"),
        ("", "Abs", 13, None, "float"),
        ("x", "Neg", 1, None, "float"),
        ("", "Erf", 9, 10, "float"),
        ("", "Erf", 11, 13, "float"),
    )
    theirs = table(
        ("", "Sin", 7, 22, "float"),
        ("", "Abs", 6, 13, "float int8"),
        ("", "Neg", 13, None, "float"),
        ("", "Erf", 9, 13, "float"),
        ("", "Or", 7, None, "bool"),
    )
    assert [(each.gap, each.op) for each in diff(ours, theirs)] == list(
        zip(Gap, ["Or", "Sin", "Abs", "Neg", "Abs", "Erf"])
    )
    assert (Gap.STALE, "Sin") in [each[:2] for each in diff(shipped(WEBGPU), standard_table())]


def test_the_commands(tmp_path):
    assert "float, float16" in command("kernels", "show", "webgpu", "gelu").stdout
    assert "stale version range" in command("kernels", "diff", "webgpu", "cpu").stdout
    assert command("kernels", "capture", "cpu", tmp_path / "cpu.json").returncode == 0
    assert (
        fusions.explain(
            parse("g (float x) => (y) { y = Neg(x) }"), kernels=tmp_path / "cpu.json"
        ).provider
        == CPU
    )
    assert "not available" in command("kernels", "capture", "dml").stderr


def test_damaged_tables_are_read_or_refused(tmp_path):
    json = KernelTable(WEBGPU, {}, shipped(WEBGPU).kernels[:6]).dumps()
    accepted = 0
    for seed in range(1500):
        rng = np.random.default_rng(seed)
        text = bytearray((DOCUMENT, WEB_DOCUMENT, json)[seed % 3].encode())
        for at in rng.integers(len(text), size=rng.integers(1, 4)):
            text[at : at + rng.choice([0, 1, 12])] = bytes(
                rng.choice(list(b'|*[]{}",+-( 09e\n\xff'), rng.integers(3)).tolist()
            )
        (tmp_path / "table").write_bytes(text)
        with contextlib.suppress(fusions.ModelError):
            table = read_table(tmp_path / "table", CUDA if seed % 3 == 0 else None)
            assert KernelTable.loads(table.dumps()).dumps() == table.dumps()
            accepted += 1
    assert 300 < accepted < 1400
