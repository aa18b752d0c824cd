"""A seeded slice of the probe finds nothing new, and nothing that `optimize` leaves silently."""

import onnx
import pytest
from helpers import assert_close, command, run

import fusions
from fusions.errors import RunError
from fusions.probe import campaign
from fusions.probe.case import Case
from fusions.probe.dice import Dice
from fusions.probe.generator import Generator
from fusions.probe.trial import Afterwards
from fusions.providers.profiles import webgpu as profile
from fusions.providers.target import Target


def news(found):
    return {kind: found.samples[kind] for kind in found.failures if kind.is_news}


@pytest.mark.parametrize("cases", [50, pytest.param(200, marks=pytest.mark.extended)])
def test_the_plugin(cases, webgpu):
    found = campaign.probe(campaign.Plan(cases=cases, seed=400, optimize=True, shrink=False))
    assert not news(found)
    assert Afterwards.RIGHT in {kind.afterwards for kind in found.failures}


@pytest.mark.extended
@pytest.mark.parametrize("ep", ["webgpu", "js"])
def test_a_browser(ep, chromium):
    plan = campaign.Plan(ep, "onnxruntime-web@1.31.1", cases=80, optimize=True, shrink=False)
    found = campaign.probe(plan)
    assert found.compared.total() > 60 and not news(found)


def with_open_arguments(model, feed):
    """Make inputs of the constants, so that a repair cannot know its axes, pads or steps."""
    for tensor in model.graph.initializer:
        feed[tensor.name] = onnx.numpy_helper.to_array(tensor)
        declared = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(declared)
    model.graph.ClearField("initializer")


@pytest.mark.parametrize("count", [300, pytest.param(1500, marks=pytest.mark.extended)])
@pytest.mark.parametrize("ep", ["webgpu", "js"])
def test_repairs_are_exact(ep, count, child):
    """This needs no device, so it reaches far more forms."""
    target = Target.create(ep)
    generator, repaired = Generator(target.main.whole_table(), 23, fp16=False), 0
    for seed in range(count):
        case = generator.case(generator.kind(str(seed)), Dice(str(seed)))
        feed = case.feed()
        if case.truth or sum(each.size for each in feed.values()) > 20_000:
            continue
        if seed % 4 == 1:
            with_open_arguments(case.model, feed)
        elif seed % 4 == 3 and feed:
            case.model.graph.input[seed % len(feed)].type.tensor_type.ClearField("shape")
        if (result := fusions.optimize(case.model, ep)).report.repairs:
            try:
                wanted = run(child, case.model, [feed])
            except RunError:
                continue
            assert_close(wanted, run(child, result.model, [feed]), 2e-3)
            repaired += 1
    assert repaired > count / 25


@pytest.mark.extended
def test_a_fault_that_is_not_known_is_found_and_shrunk(webgpu, monkeypatch):
    unaware = profile.PROFILE.at(profile.PROFILE.releases[-1])
    monkeypatch.setitem(vars(unaware), "hazards", [])
    found = campaign.probe(campaign.Plan(cases=30, ops=["Slice"]))
    ((kind, sample),) = news(found).items()
    case = Case.parse(sample.text)
    assert (kind.op, kind.symptom) == ("Slice", "wrong values")
    assert sum(each.size for each in case.feed().values()) < 100


def test_the_command(webgpu, tmp_path):
    done = command("kernels", "probe", "--op", "Slice", "--cases", 20, "--save", tmp_path)
    assert done.returncode == 0 and "slice-backwards" in done.stdout
    assert Case.parse((tmp_path / "Slice-1.onnxtxt").read_text()).model.graph.node
    assert "did you mean" in command("kernels", "probe", "--op", "Slize").stderr
