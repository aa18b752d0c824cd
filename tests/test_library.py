import copy
from concurrent.futures import ThreadPoolExecutor

import models
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
import pytest
from helpers import assert_same, parse, saved
from test_files import essence, unusual

import fusions
from fusions import op, testing, var

x = var()
CHAIN = (
    "g (float[N] x) => (float[N] y) { [first] a = Neg(x)  [second] b = Neg(a)  [last] y = Tanh(b) }"
)


@fusions.rule(op.Neg(op.Neg(x)), providers=["webgpu"])
def double_negation(m):
    """-(-x) -> x"""
    return m[x]


def test_each_kind_of_model_comes_back_as_that_kind_and_is_not_changed(tmp_path, child, capfd):
    proto = models.decoder()
    proto.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["eps2"], value=proto.graph.initializer[5])
    )
    next(node for node in proto.graph.node if "eps" in node.input).input[1] = "eps2"
    path = saved(proto, tmp_path / "m.onnx")
    kinds = [
        (path, ir.Model, lambda each: each.read_bytes()),
        (str(path), ir.Model, str),
        (copy.deepcopy(proto), onnx.ModelProto, lambda each: each.SerializeToString()),
        (ir.load(path), ir.Model, lambda each: ir.to_proto(each).SerializeToString()),
        (gs.import_onnx(copy.deepcopy(proto)), gs.Graph, str),
    ]
    for given, kind, snapshot in kinds:
        before = snapshot(given)
        result = fusions.optimize(given, ep="webgpu")
        result.save(tmp_path / "out.onnx")
        assert isinstance(result.model, kind) and snapshot(given) == before
        testing.assert_owners(tmp_path / "out.onnx", MultiHeadAttention="webgpu")
        assert_same(child, proto, onnx.load(tmp_path / "out.onnx"))
    assert capfd.readouterr() == ("", "")


def test_an_ir_model_with_external_data_is_saved_whole_elsewhere(tmp_path, child):
    onnx.save(models.encoder(), tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    fusions.optimize(ir.load(tmp_path / "m.onnx"), "webgpu").save(tmp_path / "other" / "m.onnx")
    assert_same(child, models.encoder(), onnx.load(tmp_path / "other" / "m.onnx"))
    with pytest.raises(fusions.ModelError, match="pass the model's path"):
        fusions.optimize(onnx.load(tmp_path / "m.onnx", load_external_data=False))


def test_errors_are_typed():
    with pytest.raises(fusions.ModelError, match="a dict is not a model"):
        fusions.optimize({})
    with pytest.raises(fusions.OptionError):
        fusions.optimize(parse(CHAIN), "tpu")
    with pytest.raises(TypeError, match="levle"):
        fusions.optimize(parse(CHAIN), levle=1)


def test_threads_share_a_model_and_a_pipeline():
    model, pipeline = models.decoder(), fusions.Pipeline()

    def encoded(ep):
        return fusions.optimize(model, ep, pipeline=pipeline).model.SerializeToString()

    eps = ["webgpu", "cpu", "js", None] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encoded, eps)) == list(map(encoded, eps))


def test_only_skip_and_level():
    def counts(**options):
        return testing.op_counts(fusions.optimize(models.encoder(), "webgpu", **options))

    assert counts(only=["GeluFusion"])["Gelu"] == 2 and counts(only=["GeluFusion"])["Softmax"] == 2
    assert counts(skip=["BiasGeluFusion"])["Gelu"] == 2
    onnx.checker.check_model(fusions.optimize(models.encoder(), "webgpu", level=1).model)


def test_a_pipeline_can_be_edited():
    pipeline = fusions.Pipeline().add(double_negation, before="ConvFolding").remove("GeluFusion")
    order = [each.name for each in pipeline.move("ConvFolding", before="DoubleNegation").passes]
    assert order.index("ConvFolding") + 1 == order.index("DoubleNegation")
    assert "GeluFusion" not in order
    assert "GeluFusion" in [each.name for each in fusions.Pipeline().passes]
    with pytest.raises(fusions.OptionError, match="already has"):
        pipeline.add(double_negation)


def test_a_users_rule_gets_the_guards():
    def refusals(text=CHAIN, ep="webgpu", **options):
        pipeline = fusions.Pipeline().add(double_negation)
        return [
            each.reason
            for each in fusions.optimize(
                parse(text), ep, pipeline=pipeline, **options
            ).report.near_misses
        ]

    assert refusals() == []
    assert refusals(ep="cpu") == ["cpu is not in the pass's allowlist"]
    assert refusals(assign={"first": "cpu"}) == ["its nodes have different owners: cpu, webgpu"]
    assert refusals(CHAIN.replace("Tanh(b)", "Add(a, b)")) == ["'a' is also read by 'last'"]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda m: m.op.Softsign(m[x]), "webgpu could not run Softsign"),
        (lambda m: m.op.Cast(m[x], to=10), "would be float16"),
        (lambda m: m.op.Unsqueeze(m[x], axes=[0]), "would have shape"),
        (lambda m: m.ms.BiasAdd(m[x], m[x], m[x]), "a browser falls back"),
        (lambda m: m.op.Gelu(m[x]), "opset 17 has no Gelu"),
    ],
)
def test_a_bad_replacement_is_refused(build, reason):
    pipeline = fusions.Pipeline([fusions.rule(op.Tanh(x))(build)])
    result = fusions.optimize(parse(CHAIN), "webgpu", pipeline=pipeline)
    assert reason in result.report.near_misses[0].reason
    assert result.report.after.ops == result.report.before.ops


def test_a_rule_that_never_settles_is_named():
    @fusions.rule(op.Tanh(x))
    def restless(m):
        return m.op.Tanh(m.op.Abs(m[x]))

    with pytest.raises(fusions.CheckError, match="Restless keeps rewriting"):
        fusions.optimize(parse(CHAIN), "cpu", pipeline=fusions.Pipeline([restless]))


def test_a_graphsurgeon_pass_loses_nothing():
    def tidy(graph):
        graph.cleanup(recurse_subgraphs=True).toposort()

    model = unusual()
    pipeline = fusions.Pipeline([fusions.graphsurgeon_pass(tidy, level=1)])
    assert essence(fusions.optimize(model, pipeline=pipeline).model) == essence(unusual())


def test_a_graphsurgeon_pass_keeps_owners_and_its_allowlist(child):
    def tanh_by_sigmoid(graph):
        node = next(node for node in graph.nodes if node.op == "Tanh")
        two = gs.Constant("two", np.array(2, np.float32))
        (doubled,) = graph.layer(op="Mul", inputs=[node.inputs[0], two], outputs=["doubled"])
        (sigmoid,) = graph.layer(op="Sigmoid", inputs=[doubled], outputs=["sigmoid"])
        (scaled,) = graph.layer(op="Mul", inputs=[sigmoid, two], outputs=["scaled"])
        graph.layer(
            op="Sub", inputs=[scaled, np.array(1, np.float32)], outputs=[node.outputs.pop()]
        )
        graph.cleanup().toposort()

    def run(providers):
        pipeline = fusions.Pipeline().add(
            fusions.graphsurgeon_pass(tanh_by_sigmoid, providers=providers)
        )
        return fusions.optimize(
            parse(CHAIN), "webgpu", pipeline=pipeline, assign={"first": "dml", "last": "cuda"}
        )

    testing.assert_owners(run(None), Sub="cuda")
    assert_same(child, parse(CHAIN), run(None).model)
    assert run(None).report.after.owners["DmlExecutionProvider"] == 1
    testing.assert_op_counts(run(["webgpu"]), Tanh=1, Sub=0)
    assert "cuda is not in" in run(["webgpu"]).report.near_misses[0].reason


def test_passes_load_through_an_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "extra-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[fusions.passes]\nnegation = {__name__}:double_negation\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert testing.op_counts(fusions.optimize(parse(CHAIN), "webgpu")) == {"Tanh": 1}


def test_assertions_show_the_difference_and_the_reason():
    result = fusions.optimize(
        parse("g (float[N] x) => (y, s) { s = Sigmoid(x)  m = Mul(x, s)  y = IsNaN(m) }"), "webgpu"
    )
    with pytest.raises(AssertionError, match=r"QuickGelu: expected 1, found 0\n.*'s' is an output"):
        testing.assert_op_counts(result, QuickGelu=1)
    with pytest.raises(AssertionError, match="expected WebGpuExecutionProvider, found CPU"):
        testing.assert_owners(result, IsNaN="webgpu")
    with pytest.raises(AssertionError, match=r"1 x IsNaN \(no kernel"):
        testing.assert_no_fallback(result)
    with pytest.raises(AssertionError, match="output 'y' has a relative error"):
        testing.assert_same_values(parse(CHAIN), parse(CHAIN.replace("Tanh", "Sin")))


def test_the_snapshot_fixture(pytester):
    def write(text):
        saved(parse(text), pytester.path / "m.onnx")

    pytester.makepyfile("def test_m(op_counts_snapshot): op_counts_snapshot('m.onnx')")
    write(CHAIN)
    pytester.runpytest().stdout.fnmatch_lines(["*run pytest --update-op-counts*"])
    pytester.runpytest("--update-op-counts").assert_outcomes(passed=1)
    pytester.runpytest().assert_outcomes(passed=1)
    write(CHAIN.replace("Tanh", "Sin"))
    pytester.runpytest().stdout.fnmatch_lines(
        ["*Sin: expected 0, found 1*", "*Tanh: expected 1, found 0*"]
    )
