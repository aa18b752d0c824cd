"""Each case in `golden/` gives the nodes and the reasons that it states, and keeps its values."""

import re

import pytest
from goldens import GOLDENS, comments, feeds, listing, load, optimized, outcome, reasons
from helpers import assert_same

from fusions.providers import names


def narrowed(model, result):
    """Return the original with the sizes that the result has fixed."""
    fixed = {info.name: info for info in result.graph.input}
    for info in model.graph.input:
        info.CopyFrom(fixed.get(info.name, info))
    return model


def for_a_rerun(flags):
    """Leave out the flags that name dimensions and nodes, which the result no longer has."""
    naming = ("--dim", "--assign")
    return [flag for flag, before in zip(flags, ["", *flags]) if {flag, before}.isdisjoint(naming)]


@pytest.mark.parametrize("case", GOLDENS, ids=lambda case: case.stem)
def test_golden(case, child, tmp_path, request):
    text, model, flags = load(case)
    result, report = optimized(model, flags, tmp_path)
    lines = outcome(model, result)
    if request.config.getoption("--update-golden"):
        kept = re.sub(r"^# expect:.*\n", "", text, flags=re.MULTILINE)
        case.write_text(text := kept + "".join(f"# expect: {line}\n" for line in lines))
    assert lines == comments(text, "expect")
    for wanted in comments(text, "refused"):
        assert any(wanted in reason for reason in reasons(report)), reasons(report)
    for name in comments(text, "shows"):
        assert name in report.rewrites
    if "--device-only" not in flags:
        assert_same(child, model, result, feeds=feeds(text, narrowed(model, result)))
    again, _ = optimized(result, for_a_rerun(flags), tmp_path)
    assert listing(again) == listing(result)
    assert again.SerializeToString() == result.SerializeToString()


@pytest.mark.parametrize(
    "case",
    [case for case in GOLDENS if "--ep webgpu" in case.read_text()],
    ids=lambda case: case.stem,
)
def test_golden_on_webgpu(case, webgpu, tmp_path):
    text, model, flags = load(case)
    result, _ = optimized(model, flags, tmp_path)
    setup = {
        "enable_int64": "--enable-int64" in flags,
        "graph_capture": "--graph-capture" in flags,
        "cpu_fallback": "--no-cpu-fallback" not in flags,
    }
    given = feeds(text, narrowed(model, result))
    assert_same(webgpu, model, result, names.WEBGPU, given, **setup)
