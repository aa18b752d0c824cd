"""Results on the real packages of old releases. `--all-releases` runs every one that is known."""

import dataclasses
import functools

import models
import pytest
from hazard_samples import SAMPLES
from helpers import assert_close, feeds_for, parse, tolerance_for, uses_fp16
from release_matrix import (
    SIZES,
    Case,
    backends,
    broken_promises,
    fast_decoders,
    goldens,
    is_promised,
    whole_models,
)

import fusions
from fusions.probe.campaign import has_fp16
from fusions.providers import names
from fusions.providers.releases import WEB, Release
from fusions.runtime import session
from fusions.runtime.feeds import Sizes
from fusions.runtime.places import Place
from fusions.runtime.runner import Setup

pytestmark = pytest.mark.extended

IN_PYTHON = {"onnxruntime@1.20-cpu", "onnxruntime@1.22-cpu", "onnxruntime@1.32-webgpu"}
NEWEST_WEB = {"onnxruntime-web@1.31-js", "onnxruntime-web@1.31-webgpu"}
OLDER_WEB = {f"onnxruntime-web@{x}" for x in ("1.20-cpu", "1.22-js", "1.23-webgpu", "1.26-webgpu")}
BY_DEFAULT = {
    "test_whole_models": IN_PYTHON | OLDER_WEB | NEWEST_WEB,
    "test_fast_decoders": IN_PYTHON | {f"onnxruntime-web@1.{x}" for x in ("22-js", "26-webgpu")},
    "test_heads_of_16": {"onnxruntime-web@1.26-webgpu"},
    "test_a_constant_on_both_sides": {"onnxruntime-web@1.23-webgpu"},
    "test_quantized_weights": IN_PYTHON | OLDER_WEB,
    "test_half_precision": {f"onnxruntime-web@1.{x}" for x in ("22-js", "26-webgpu")},
    "test_goldens": IN_PYTHON,
    "test_faults_of_the_other_backend": {"onnxruntime-web@1.24-webgpu"},
    "test_hazards": IN_PYTHON | {"onnxruntime-web@1.31-js"},
}
"""The releases at which behaviour changes, as far as a browser without a GPU has time for."""


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--all-releases")
    wanted = BY_DEFAULT[metafunc.function.__name__]
    chosen = [each for each in backends() if everything or str(each) in wanted]
    metafunc.parametrize("backend", chosen, ids=str)


def is_silent(outcome):
    return isinstance(outcome, str) or "the runtime ignored an error" in str(outcome)


@functools.cache
def takes_fp16(runner, provider):
    """Chromium's software adapter does not."""
    return has_fp16(Place(runner, Setup(provider)))


@pytest.fixture
def runner_for(backend, runner_of):
    """`runner_for(model)` gives a `Runner` on the backend that has the model's types."""

    def runner(model):
        usual = runner_of(backend.runtime)
        if backend.package != WEB or not uses_fp16(model) or takes_fp16(usual, backend.provider):
            return usual
        return runner_of(backend.runtime, in_node=True)

    return runner


def test_whole_models(backend, runner_of, request):
    runner, cases = runner_of(backend.runtime), whole_models()
    if backend.package == WEB and not request.config.getoption("--all-releases"):
        cases = [Case("decoder", models.decoder(layers=1), sizes=SIZES[1::2])]
    faults = [x for case in cases for x in broken_promises(case, backend, runner)]
    assert not faults, "\n".join(faults)


def test_fast_decoders(backend, runner_of):
    runner = runner_of(backend.runtime)
    faults = [x for case in fast_decoders() for x in broken_promises(case, backend, runner)]
    assert not faults, "\n".join(faults)


def test_heads_of_16(backend, runner_of):
    """Chromium's software adapter does not show that the flash kernel gets them wrong."""
    case = Case("decoder", models.decoder(models.DEEP), sizes=(Sizes(1, 1, 5, padded=False),))
    assert not list(broken_promises(case, backend, runner_of(backend.runtime, in_node=True)))


def assert_like_installed(model, dtype, backend, runner_for):
    """Each release computes what the installed one does. A default result may stop instead."""
    ep = names.short(backend.provider)
    # In fp16 the rows of padding are not defined, since all their keys are masked.
    sizes = SIZES[1], dataclasses.replace(SIZES[2], padded="16" not in dtype)
    for runtime in ((), backend.runtime):
        try:
            result = fusions.optimize(model, ep, dtype=dtype, calibration=False, runtime=runtime)
        except fusions.OptionError:
            assert dtype == "q8"
            continue
        encoded, feeds = result.model.SerializeToString(), feeds_for(result.model, sizes)
        got = runner_for(result.model).outcomes(encoded, Setup(backend.provider), feeds)
        if isinstance(got[0], fusions.RunError):
            is_too_old = backend.release < Release.of(result.report.oldest_runtime)
            assert not runtime and (is_too_old or not is_promised(result.report, backend)), got[0]
        else:
            tolerance = max(1e-3, tolerance_for(result.model))
            assert_close(session.run(encoded, Setup(), feeds), got, tolerance)


@pytest.mark.parametrize("dtype", ["q4", "q8"])
def test_quantized_weights(backend, dtype, runner_for):
    assert_like_installed(models.tied_decoder(), dtype, backend, runner_for)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [(models.tied_decoder, "q4f16"), (models.encoder, "fp16"), (models.convolutional, "fp16")],
)
def test_half_precision(backend, model, dtype, runner_for):
    assert_like_installed(model(), dtype, backend, runner_for)


def test_a_constant_on_both_sides(backend, runner_of):
    """The original has one for each side, and the same content in both."""
    twos = ", ".join("2" * 32)
    model = parse(f"""g (float[32] x) => (float[32] y, float[32] z)
        <float[32] a = {{{twos}}}, float[32] b = {{{twos}}}>
        {{ y = Add(x, a)  z = Mod <fmod = 1> (x, b) }}""")
    case = Case("shared constant", model)
    assert not list(broken_promises(case, backend, runner_of(backend.runtime)))
    assert fusions.optimize(case.defaults["js"].model, "js").model == case.defaults["js"].model


def test_goldens(backend, runner_for, request):
    """Without `--all-releases` each backend takes its own third of them."""
    cases = goldens()
    if not request.config.getoption("--all-releases"):
        cases = cases[sorted(IN_PYTHON).index(str(backend)) :: 3]
    usable = (case for case in cases if case.truth)
    faults = [x for case in usable for x in broken_promises(case, backend, runner_for(case.model))]
    assert not faults, "\n".join(faults)


def test_faults_of_the_other_backend(backend, runner_for):
    """One was ported from the other, so each may have a fault that was only seen in its twin."""
    faults = []
    twin = {names.JS: names.WEBGPU, names.WEBGPU: names.JS}.get(backend.provider)
    own = {each.hazard.name for each in SAMPLES if each.provider in (backend.provider, names.CPU)}
    for sample in (each for each in SAMPLES if each.provider == twin and not each.needs_capture):
        model = sample.case.model
        if sample.hazard.name in own or "oversized" in str(sample):
            continue
        if not sample._replace(provider=backend.provider).explains(model, backend.release):
            outcome = sample.outcome(runner_for(model), provider=backend.provider)
            faults += [f"{sample}: {outcome}"] * is_silent(outcome)
    assert not faults, "\n".join(faults)


def test_hazards(backend, runner_for):
    """In a release that is said to lack a hazard, its sample has no wrong values unaccounted for.
    In its last release it fails as stated. In each, its repair is right or is not claimed."""
    faults = []
    for sample in SAMPLES:
        model, is_large = sample.case.model, "oversized" in str(sample)
        if sample.provider != backend.provider or sample.needs_capture or is_large:
            continue
        if str(backend) == "onnxruntime@1.32-webgpu":
            continue
        outcome = sample.outcome(runner := runner_for(model))
        if not sample.hazards_in(model, backend.release) and is_silent(outcome):
            faults.append(f"{sample} is wrong here too: {outcome}")
        is_due = backend.release == sample.last_release(backend.package)
        # In a browser an error has other words.
        stops = isinstance(outcome, fusions.RunError) and not sample.hazard.silent
        excused = sample.depends_on_adapter or (backend.package == WEB and stops)
        if is_due and not (sample.is_specific(outcome) or excused):
            faults.append(f"{sample} does not fail as stated: {outcome}")
        if outcome is not None and sample.is_repaired and sample.hazards_in(model, backend.release):
            result = fusions.optimize(model, names.short(backend.provider), runtime=backend.runtime)
            is_named = result.report.after.hazards or "loads neither" in str(result.report.notes)
            if is_named or sample.outcome(runner, provider=names.CPU):
                continue  # It is left with the cause, or is too new for this release.
            if again := sample.outcome(runner, result.model):
                faults.append(f"{sample} is not repaired: {again}")
    assert not faults, "\n".join(faults)
