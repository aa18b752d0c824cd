"""Each hazard is reproduced on the real provider, and repaired.

A failure may mean that a release has fixed one. `test_releases.py` does the same in browsers.
"""

import pytest
from hazard_samples import SAMPLES
from helpers import ROOT, assert_same, parse

import fusions
from fusions.providers import names, overtaking
from fusions.providers.hazard import Way
from fusions.providers.profiles import PROFILES
from fusions.runtime.local import Local

NEWEST = PROFILES[names.WEBGPU].releases[-1]
ON_THE_PLUGIN = [
    pytest.param(each, id=str(each), marks=[pytest.mark.extended] * ("oversized" in str(each)))
    for each in SAMPLES
    if each.provider == names.WEBGPU and each.hazard.releases.covers(NEWEST)
]


@pytest.fixture(scope="module")
def cpu():
    with Local() as runner:
        yield runner


@pytest.fixture(scope="module")
def plugin(webgpu, cpu):
    return cpu


def test_no_sample_is_left_over():
    files = (ROOT / "tests" / "faults").glob("*/*")
    wanted = sorted([*map(str, SAMPLES), f"js/{overtaking.NAME}"])
    assert sorted(f"{each.parent.name}/{each.stem}" for each in files) == wanted


def test_every_way_serves_some_hazard():
    assert {way for each in SAMPLES for way in each.hazard.ways} == set(Way)


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_the_sample_has_its_hazard(sample):
    assert sample.hazard in sample.hazards_in(sample.case.model)


@pytest.mark.parametrize("sample", ON_THE_PLUGIN)
def test_the_plugin_fails_as_stated_and_not_after_optimize(sample, plugin):
    outcome = sample.outcome(plugin)
    is_excused = sample.needs_other_adapter or (sample.needs_older_plugin and outcome is None)
    assert sample.is_specific(outcome) or is_excused, outcome
    if sample.is_repaired:
        assert sample.outcome(plugin, fusions.optimize(sample.case.model, "webgpu").model) is None


@pytest.mark.extended
@pytest.mark.parametrize("sample", [each for each in SAMPLES if each.needs_older_plugin], ids=str)
def test_the_older_plugin_fails_as_stated(sample, older_plugin):
    assert sample.is_specific(sample.outcome(older_plugin))


@pytest.mark.parametrize(("runtime", "pads"), [("3.3", True), ("3.8", False)])
def test_a_build_that_has_mended_a_fault_needs_no_repair(runtime, pads):
    (sample,) = (each for each in SAMPLES if each.hazard.name == "overrun-scores")
    result = fusions.optimize(sample.case.model, "webgpu", runtime=f"transformers.js@{runtime}")
    assert ("Pad" in {node.op_type for node in result.model.graph.node}) == pads


@pytest.mark.parametrize(("right", "stops"), [("2,1,4,4", True), ("2,2,4,4", False)])
def test_a_repair_does_not_lead_jsep_to_wrong_values(right, stops):
    """JSEP stops at the product with a vector, and may be wrong where the other one broadcasts."""
    model = parse(f"""g (float[2,2,4,4] a, float[{right}] b, float[4] v) => (y)
        {{ product = MatMul(a, b)  y = MatMul(product, v) }}""")
    assert any("JSEP" in each for each in fusions.optimize(model, "webgpu").report.checks) == stops
    aimed = fusions.optimize(model, "js").report
    assert not aimed.checks and not aimed.after.hazards


@pytest.mark.parametrize("sample", [each for each in SAMPLES if each.is_repaired], ids=str)
def test_a_repair_is_right_on_the_cpu(sample, cpu):
    ep = names.short(sample.provider)
    result = fusions.optimize(sample.case.model, ep, runtime=sample.runtime)
    assert sample.hazard not in sample.hazards_in(result.model)
    assert result.report.rewrites and not result.report.after.hazards
    if "oversized" not in str(sample):
        assert sample.outcome(cpu, result.model, names.CPU) is None


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_a_dilated_convolution_still_runs_on_the_cpu(padding, child):
    model = parse(f"""g (float[B,8,4,4] x, float[8,8,1,1] W) => (float[B,8,4,4] y)
        {{ y = Conv <kernel_shape = [1, 1], auto_pad = "{padding}"> (x, W) }}""")
    result = fusions.optimize(model, "js")
    assert [each.name for each in result.report.repairs] == ["stale-batch"]
    assert_same(child, model, result.model)
