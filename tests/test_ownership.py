import pytest
from helpers import parse

import fusions
from fusions import allowlists, testing
from fusions.providers.names import CPU, CUDA, WEBGPU
from fusions.providers.placement import PROVIDER

BIASED_GELU = """g (float[N,8] x, float[8] W) => (float[N,8] y)
    <float r = {1.4142135}, float one = {1}, float h = {0.5}> {
    [add] s = Add(x, W)  [div] a = Div(s, r)  [erf] b = Erf(a)
    [plus] c = Add(b, one)  [mul] d = Mul(s, c)  [half] y = Mul(d, h) }"""


def owned_by(provider):
    model = parse(BIASED_GELU, opset=19)
    for node in model.graph.node:
        node.metadata_props.add(key=PROVIDER, value=provider)
    return model


def assert_one_webgpu_bias_gelu(model):
    result = fusions.optimize(model, "webgpu")
    assert testing.op_counts(result) == {"BiasGelu": 1}
    testing.assert_owners(result, BiasGelu=WEBGPU)


@pytest.mark.parametrize(
    "model", [parse(BIASED_GELU, opset=19), owned_by(WEBGPU)], ids=["predicted", "stated"]
)
def test_a_webgpu_owned_gelu_with_bias_becomes_one_bias_gelu(model):
    assert_one_webgpu_bias_gelu(model)


@pytest.mark.parametrize("name", ["GeluFusion", "BiasGeluFusion"])
def test_that_fails_without_webgpu_in_either_allowlist(name, monkeypatch):
    monkeypatch.setitem(allowlists.LEVEL_2, name, allowlists.LEVEL_2[name] - {WEBGPU})
    with pytest.raises(AssertionError):
        assert_one_webgpu_bias_gelu(owned_by(WEBGPU))


def test_split_owners_block_only_the_fusion_that_spans_them():
    result = fusions.optimize(parse(BIASED_GELU), "webgpu", assign={"add": "cpu"})
    assert testing.op_counts(result) == {"Add": 1, "Gelu": 1}
    testing.assert_owners(result, Add="cpu", Gelu="webgpu")
    assert [each.reason for each in result.report.near_misses] == [
        "its nodes have different owners: cpu, webgpu"
    ]


def test_an_owner_outside_the_allowlist_blocks_it():
    result = fusions.optimize(owned_by("QNNExecutionProvider"), "webgpu")
    testing.assert_op_counts(result, Erf=1, BiasGelu=0, Gelu=0)
    testing.assert_owners(result, Erf="QNNExecutionProvider")


def test_a_narrowed_level_1_pass_keeps_to_its_providers():
    model = parse("g (bool[N] x) => (int32[N] y) { a = Cast <to = 2> (x)  y = Cast <to = 6> (a) }")
    pipeline = fusions.Pipeline().allow("CastChainElimination", ["cpu"])
    assert testing.op_counts(fusions.optimize(model, "webgpu", pipeline=pipeline)) == {"Cast": 2}
    assert testing.op_counts(fusions.optimize(model, "cpu", pipeline=pipeline)) == {"Cast": 1}


def test_predictions_are_made_again_and_a_users_edit_wins():
    annotated = fusions.optimize(parse(BIASED_GELU), "webgpu", level=1).model
    assert annotated.metadata_props[0].key == "fusions.format"
    testing.assert_owners(fusions.optimize(annotated, "cpu"), BiasGelu=CPU)
    assert not any(node.metadata_props for node in fusions.optimize(annotated).model.graph.node)
    for node in annotated.graph.node:
        next(entry for entry in node.metadata_props if entry.key == PROVIDER).value = CUDA
    testing.assert_owners(fusions.optimize(annotated, "cpu"), BiasGelu=CUDA)


def test_a_provider_without_a_table_is_said_to_be_assumed():
    report = fusions.optimize(parse(BIASED_GELU), "dml").report
    assert report.after.owners == {"DmlExecutionProvider": 1}
    assert "no kernel table for DmlExecutionProvider" in report.notes[0]


def test_every_pass_has_an_allowlist_line():
    from fusions.passes import built_in

    assert built_in().keys() == allowlists.LEVEL_1.keys() | allowlists.LEVEL_2.keys()
