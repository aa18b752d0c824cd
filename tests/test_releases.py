"""Results on the real packages of old releases. `--all-releases` runs every one that is known."""

import pytest
from hazard_samples import SAMPLES
from release_matrix import backends, broken_promises, goldens, whole_models

import fusions
from fusions.providers import names
from fusions.providers.releases import WEB

pytestmark = pytest.mark.extended

TURNING_POINTS = {
    "onnxruntime@1.20-cpu",
    "onnxruntime@1.22-cpu",
    "onnxruntime@1.32-webgpu",
    "onnxruntime-web@1.20-cpu",
    "onnxruntime-web@1.20-js",
    "onnxruntime-web@1.22-js",
    "onnxruntime-web@1.23-webgpu",
    "onnxruntime-web@1.26-webgpu",
    "onnxruntime-web@1.31-js",
    "onnxruntime-web@1.31-webgpu",
}
"""The releases at which behaviour changes."""


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        everything = metafunc.config.getoption("--all-releases")
        chosen = [each for each in backends() if everything or str(each) in TURNING_POINTS]
        metafunc.parametrize("backend", chosen, ids=str, scope="module")


def is_silent(outcome):
    return isinstance(outcome, str) or "the runtime ignored an error" in str(outcome)


def can_run(model, backend):
    """Chromium's software adapter has no fp16."""
    is_half = any(each.type.tensor_type.elem_type == 10 for each in model.graph.input)
    return not (is_half and backend.package == WEB and backend.provider != names.CPU)


def test_whole_models(backend, runner_of):
    runner = runner_of(backend.runtime)
    faults = [x for case in whole_models() for x in broken_promises(case, backend, runner)]
    assert not faults, "\n".join(faults)


def test_goldens(backend, runner_of, request):
    """Without `--all-releases` each backend takes its own sixth of them."""
    runner, cases = runner_of(backend.runtime), goldens()
    if not request.config.getoption("--all-releases"):
        cases = cases[sorted(TURNING_POINTS).index(str(backend)) % 6 :: 6]
    usable = (case for case in cases if can_run(case.model, backend) and case.truth)
    faults = [x for case in usable for x in broken_promises(case, backend, runner)]
    assert not faults, "\n".join(faults)


def test_hazards(backend, runner_of):
    """In a release that is said to lack a hazard, its sample has no wrong values unaccounted for.
    In its last release it fails as stated. In each, its repair is right."""
    runner, faults = runner_of(backend.runtime), []
    for sample in SAMPLES:
        model, is_large = sample.case.model, "oversized" in str(sample)
        if sample.provider != backend.provider or sample.needs_capture or is_large:
            continue
        if str(backend) == "onnxruntime@1.32-webgpu" or not can_run(model, backend):
            continue
        outcome = sample.outcome(runner)
        if not sample.hazards_in(model, backend.release) and is_silent(outcome):
            faults.append(f"{sample} is wrong here too: {outcome}")
        is_due = backend.release == sample.last_release(backend.package)
        if is_due and not (sample.is_specific(outcome) or sample.needs_other_adapter):
            faults.append(f"{sample} does not fail as stated: {outcome}")
        if outcome is not None and sample.is_repaired and sample.hazards_in(model, backend.release):
            result = fusions.optimize(model, names.short(backend.provider), runtime=backend.runtime)
            loads = not any("loads neither" in note for note in result.report.notes)
            if loads and (again := sample.outcome(runner, result.model)):
                faults.append(f"{sample} is not repaired: {again}")
    assert not faults, "\n".join(faults)
