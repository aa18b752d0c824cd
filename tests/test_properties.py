"""Generated graphs give the original's values after optimizing. `--fuzz-minutes` runs longer."""

import itertools
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from claims import check_claims, with_every_output
from helpers import SIZES, assert_close, feeds_for, parse, run, tolerance_for
from mutations import mutated, pick
from onnx.reference import ReferenceEvaluator
from random_graphs import random_graph

import fusions
from fusions.errors import RunError
from fusions.passes.attention import core
from fusions.providers.names import CPU, WEBGPU
from fusions.rewrite import guards
from fusions.runtime.feeds import Sizes

HERE = Path(__file__).parent
EDGES = (
    Sizes(0, 3, 2, 4),
    Sizes(2, 0, 2, 4),
    Sizes(0, 0, 0, 4),
    Sizes(5, 7, 1, 7, named={"other": 1, "batch_one": 1}),
)
FILES = sorted([*HERE.glob("golden/*.onnxtxt"), *HERE.glob("traps/cases/*.onnxtxt")])
PATTERNS = {
    path.stem: parse(text) for path in FILES if "expect: varies" not in (text := path.read_text())
}


@pytest.fixture
def seeds(request):
    """Yield a quick, fixed run of seeds; or, in the long mode, as many as fit."""
    minutes = request.config.getoption("--fuzz-minutes")
    end = time.monotonic() + 60 * minutes
    endless = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())
    return lambda quick: endless if minutes else range(quick)


def attempt(child, model, feed, provider=CPU):
    try:
        return run(child, model, [feed], provider)[0]
    except RunError:
        return None


def near_pattern(child, seed, prefix=""):
    rng = np.random.default_rng(seed)
    return mutated(PATTERNS[pick(rng, [name for name in PATTERNS if name.startswith(prefix)])], rng)


def grown(child, seed):
    return random_graph(np.random.default_rng(seed), partial(attempt, child))


def runs_of(child, model, sizes):
    try:
        feeds = feeds_for(model, sizes)
    except (RunError, ValueError, IndexError):
        return []
    return [(feed, outputs) for feed in feeds if (outputs := attempt(child, model, feed))]


def is_stable(child, model, feed, outputs):
    """Leave out inputs on which the original turns its own rounding into a large difference."""
    floats = (
        each for each in outputs.values() if getattr(each, "dtype", np.dtype(int)).kind == "f"
    )
    if not all(np.isfinite(each).all() for each in floats):
        return False
    step = tolerance_for(model) / 20
    shaken = {
        name: (each * (1 + step * np.cos(np.arange(each.size)).reshape(each.shape))).astype(
            each.dtype
        )
        if getattr(each, "dtype", np.dtype(int)).kind == "f"
        else each
        for name, each in feed.items()
    }
    try:
        assert_close([outputs], run(child, model, [shaken]), tolerance_for(model))
    except (AssertionError, RunError):
        return False
    return True


def check(child, model, seed, provider=CPU):
    """Return whether the model was valid, and so was compared."""
    runs = runs_of(child, model, SIZES if provider == WEBGPU else SIZES + EDGES)
    if not runs:
        return False
    ep = "webgpu" if provider == WEBGPU else ("webgpu", "cpu", "js", None, "webgpu")[seed % 5]
    result = fusions.optimize(model, ep).model
    for feed, wanted in runs:
        try:
            assert_close([wanted], run(child, result, [feed], provider), tolerance_for(model))
        except (AssertionError, RunError) as error:
            if provider == WEBGPU and not holds_on_device(child, model, feed, wanted):
                continue
            if breaks_the_standard(model, feed) or stops_for_emptiness(error, feed):
                continue
            if isinstance(error, RunError) or is_stable(child, model, feed, wanted):
                shapes = {name: np.shape(each) for name, each in feed.items()}
                text = "\n".join(map(onnx.printer.to_text, (model, result)))
                raise AssertionError(f"seed {seed}, {ep}, {shapes}: {error}\n{text}") from None
    assert not fusions.optimize(result, ep).report.rewrites, f"seed {seed}: a rerun changes it"
    return True


def stops_for_emptiness(error, feed):
    """A result may check that a size is not 0."""
    is_check = re.search(r"fusions\.check: .* is 0;", str(error))
    return is_check and not all(map(np.size, feed.values()))


def breaks_the_standard(model, feed):
    """The runtime joins an empty tensor to one of any shape, and leaves the result unwritten."""
    try:
        ReferenceEvaluator(model).run(None, feed)
    except Exception as error:
        return "concatenation axis must match" in str(error)
    return False


def holds_on_device(child, model, feed, wanted):
    try:
        assert_close([wanted], run(child, model, [feed], WEBGPU), tolerance_for(model))
    except (AssertionError, RunError):
        return False
    return True


@pytest.mark.parametrize(
    ("generate", "quick"),
    [
        (near_pattern, 250),
        (grown, 120),
        pytest.param(near_pattern, 900, marks=pytest.mark.extended),
    ],
)
def test_values_hold(generate, quick, child, seeds):
    compared = sum(check(child, generate(child, seed), seed) for seed in seeds(quick))
    print(f"{compared} valid graphs")
    assert compared > quick / 3


@pytest.mark.extended
@pytest.mark.parametrize(("generate", "quick"), [(near_pattern, 150), (grown, 30)])
def test_values_hold_on_webgpu(generate, quick, webgpu, seeds):
    compared = sum(check(webgpu, generate(webgpu, seed), seed, WEBGPU) for seed in seeds(quick))
    print(f"{compared} valid graphs")
    assert compared > quick / 3


@pytest.mark.extended
@pytest.mark.parametrize(("generate", "quick"), [(near_pattern, 300), (grown, 120)])
def test_every_claim_of_the_analysis_holds(generate, quick, child, seeds):
    count = 0
    for seed in seeds(quick):
        original = generate(child, seed)
        runs = runs_of(child, original, SIZES + EDGES)
        for model in (original, fusions.optimize(original, "webgpu").model) if runs else ():
            for feed, _ in runs:
                if outputs := attempt(child, with_every_output(model), feed):
                    try:
                        count += check_claims(model, feed, outputs)
                    except AssertionError as error:
                        raise AssertionError(
                            f"seed {seed}: {error}\n{onnx.printer.to_text(model)}"
                        ) from None
    assert count > 10 * quick


@pytest.mark.parametrize(
    ("module", "guard", "prefix"),
    [(core, "require_last_axis", "attention"), (guards, "_check_same_kind_of_value", "gelu")],
)
def test_a_removed_guard_is_caught(module, guard, prefix, child, monkeypatch):
    monkeypatch.setattr(module, guard, lambda *_: None)
    with pytest.raises(AssertionError, match=r"seed \d+"):
        for seed in range(3000):
            check(child, near_pattern(child, seed, prefix), seed)
