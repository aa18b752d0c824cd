"""Whole models through the production pipeline, on the CPU and on the real WebGPU provider."""

import models
import numpy as np
import pytest
from helpers import assert_same, feeds_for, run, saved

import fusions
from fusions import testing
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime import trace
from fusions.runtime.feeds import Sizes
from fusions.runtime.runner import Setup

BOTH = pytest.mark.parametrize("build", [models.encoder, models.decoder])


def test_the_encoder_is_fused():
    result = fusions.optimize(models.encoder(), "webgpu")
    testing.assert_op_counts(result, MultiHeadAttention=2, BiasGelu=2, SkipLayerNormalization=4)
    testing.assert_op_counts(result, MatMul=8, Softmax=0, Erf=0, ReduceMean=0, Transpose=0)
    testing.assert_no_fallback(result)


def test_the_decoder_is_fused():
    result = fusions.optimize(models.decoder(), "webgpu")
    testing.assert_op_counts(result, MultiHeadAttention=2, RotaryEmbedding=4, QuickGelu=2)
    testing.assert_op_counts(result, SkipSimplifiedLayerNormalization=4, IsNaN=0, Transpose=0)
    testing.assert_no_fallback(result)
    assert (result.report.after.uploads, result.report.after.readbacks) == (1, 0)


@BOTH
@pytest.mark.parametrize("ep", ["webgpu", "js", "cpu", "cuda", "dml", "acl", None])
def test_every_result_also_runs_on_the_cpu(build, ep, child):
    assert_same(child, build(), fusions.optimize(build(), ep).model)


@BOTH
@pytest.mark.parametrize("int64", [False, True])
def test_values_on_webgpu(build, int64, webgpu):
    result = fusions.optimize(build(), "webgpu", enable_int64=int64)
    assert result.report.after.readbacks == 0
    assert_same(webgpu, build(), result.model, WEBGPU, enable_int64=int64)


@BOTH
@pytest.mark.parametrize("int64", [False, True])
@pytest.mark.parametrize("optimized", [False, True])
def test_owners_and_copies_are_the_runtimes(
    build, int64, optimized, webgpu, plugin_runtime, tmp_path
):
    model = fusions.optimize(build(), "webgpu", enable_int64=int64).model if optimized else build()
    report = fusions.explain(
        model, "webgpu", all_nodes=True, enable_int64=int64, runtime=plugin_runtime
    )
    real = webgpu(
        trace.assignment, saved(model, tmp_path / "m.onnx"), Setup(WEBGPU, enable_int64=int64)
    )
    predicted = {node.name: node.owner for node in report.nodes}
    assert real.owners.items() <= predicted.items()
    assert all(
        "Transpose" in name for name in predicted.keys() - real.owners.keys()
    )  # It merges some.
    assert (report.before.uploads, report.before.readbacks) == (real.uploads, real.readbacks)


@pytest.mark.parametrize("provider", [CPU, WEBGPU])
def test_generation_from_a_left_padded_batch(provider, request):
    child = request.getfixturevalue("webgpu" if provider == WEBGPU else "child")

    def generate(model, where):
        (feed,) = feeds_for(models.decoder(), [Sizes(batch=2, tokens=6, past=0)])
        tokens = []
        for _ in range(6):
            (out,) = run(child, model, [feed], where)
            tokens.append(out["logits"][:, -1:].argmax(-1))
            feed = {name.replace("present", "past"): out[name] for name in list(out)[1:]} | {
                "input_ids": tokens[-1],
                "position_ids": feed["position_ids"][:, -1:] + 1,
                "attention_mask": np.pad(
                    feed["attention_mask"], [(0, 0), (0, 1)], constant_values=1
                ),
            }
        return np.hstack(tokens).tolist()

    result = fusions.optimize(models.decoder(), "webgpu").model
    assert generate(result, provider) == generate(models.decoder(), CPU)


def test_graph_capture_is_right_on_a_second_input(webgpu):
    sizes = Sizes(batch=2, tokens=12)
    result = fusions.optimize(
        models.encoder(), "webgpu", graph_capture=True, dims={"batch": 2, "sequence": 12}
    )
    feeds = feeds_for(models.encoder(), [sizes] * 3)
    assert_same(
        webgpu, models.encoder(), result.model, WEBGPU, feeds, graph_capture=True, enable_int64=True
    )


def test_graph_capture_of_a_long_query_uses_no_faulty_form(webgpu):
    options = {"graph_capture": True, "dims": {"batch": 1, "sequence": 40}}
    result = fusions.optimize(models.encoder(), "webgpu", **options)
    feeds = feeds_for(models.encoder(), [Sizes(tokens=40)] * 2)
    assert_same(
        webgpu, models.encoder(), result.model, WEBGPU, feeds, graph_capture=True, enable_int64=True
    )
    flash = fusions.optimize(models.encoder(), "webgpu", adapter="nvidia", **options)
    testing.assert_op_counts(flash, MultiHeadAttention=2)


def test_no_cpu_fallback_loads_or_names_what_is_in_the_way(webgpu):
    with pytest.raises(fusions.FallbackError, match=r"Cast \(.*'/seen/Cast"):
        fusions.optimize(
            models.encoder(), "webgpu", cpu_fallback=False, dims={"batch": 1, "sequence": 8}
        )
    options = {"cpu_fallback": False, "enable_int64": True}
    result = fusions.optimize(
        models.encoder(), "webgpu", dims={"batch": 1, "sequence": 8}, **options
    )
    feeds = feeds_for(result.model)[:1]
    assert_same(webgpu, models.encoder(), result.model, WEBGPU, feeds, **options)
