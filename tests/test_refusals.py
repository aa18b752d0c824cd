"""Every place that refuses a rewrite is reached by a near miss, and its reason is asserted.

The places are found in the source's syntax tree. A near miss of one of our passes belongs in
`golden/`. The guards that only a faulty rule can meet have such a rule here.
"""

import ast
import contextlib
import inspect
from pathlib import Path
from typing import NamedTuple

import pytest
from goldens import GOLDENS, comments, load, optimized, reasons
from helpers import assert_same, parse

import fusions
from fusions import op, var, weights
from fusions.graph import Type
from fusions.rewrite import Editor, Refusal, growth

PACKAGE = Path(fusions.__file__).parent
REFUSING = {"require", "need", "fixed", "refuse", "Refusal", "Choice"}

x = var()
NEGATION = "g (float[N,8] x) => (float[N,8] y) { y = Neg(x) }"
SIGN = "g (float[N,8] x) => (float[N,8] y) { s = Softsign(x)  y = Sign(s) }"

FAULTY_RULES = {
    "opset 17 has no Mish": lambda m: m.op.Mish(m[x]),
    "Not takes no float": lambda m: m.op.Not(m[x]),
    "the result would be float16, not float": lambda m: m.cast(m[x], Type.FLOAT16),
    "the result would have shape [8, N], not [N, 8]": lambda m: m.op.Transpose(m[x]),
    "the type of an operand is unknown": lambda m: m.dtype(m.emit("Own", m[x], domain="own")[0]),
    "could not run it: cpu has none for BiasAdd": lambda m: m.ms.BiasAdd(m[x], m[x], m[x]),
    "webgpu could not run Softsign": lambda m: m.op.Softsign(m[x]),
}
"""Replacements for a Neg, by the reason for which the guards refuse them."""

TOO_LARGE = {
    "its weights would be too large for some adapters": """
        g (float[N,512] x, float[512,256] Wq, float[512,256] Wk, float[512,256] Wv)
          => (float[N,256] q, float[N,256] k, float[N,256] v)
        { q = MatMul(x, Wq)  k = MatMul(x, Wk)  v = MatMul(x, Wv) }""",
    "the fp16 weight is too large to check": """
        g (float16[N,16] x, float16[16,16] W) => (float16[N,16] y) <float16 half = {14336}>
        { m = MatMul(x, W)  y = Mul(m, half) }""",
    "the weight is too large to rearrange in memory": """
        g (float[N,4,8] x, float[32,16] W) => (float[N,16] y)
        { t = Transpose <perm = [0,2,1]> (x)  f = Flatten(t)  y = MatMul(f, W) }""",
    "the weight has been rewritten too often": """
        g (float[N,8] x, float[8,8] W) => (float[N,8] y) <float k = {1.1}>
        { a = MatMul(x, W)  b = Mul(a, k)  c = Mul(b, k)  y = Mul(c, k) }""",
}
"""Models that meet a limit once `low_limits` has lowered it. At full size they would be slow."""


class Place(NamedTuple):
    """A call, known by where it ends, since calls in a chain start together."""

    path: str
    line: int
    column: int


def places():
    for path in sorted([*PACKAGE.glob("passes/**/*.py"), *PACKAGE.glob("rewrite/**/*.py")]):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                *owners, name = ast.unparse(node.func).split(".")
                if name in REFUSING and owners[-1:] in ([], ["m"], ["editor"]):
                    yield Place(str(path), node.end_lineno, node.end_col_offset), ast.unparse(node)


def calls_under_way():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if frame.f_code.co_filename.startswith(str(PACKAGE)):
            at = inspect.getframeinfo(frame, context=0).positions
            yield Place(frame.f_code.co_filename, at.end_lineno, at.end_col_offset)


@pytest.fixture
def refusals(monkeypatch):
    """A list that gains each reason that is given, with each call that was under way."""
    found, refuse = [], Editor.refuse

    def made(self, reason):
        found.extend((place, reason) for place in calls_under_way())

    def reported(self, node, reason):
        made(self, reason)
        refuse(self, node, reason)

    monkeypatch.setattr(Refusal, "__init__", made)
    monkeypatch.setattr(Editor, "refuse", reported)
    return found


@contextlib.contextmanager
def low_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "WHOLE_BYTES", 1024)
        patch.setattr(growth, "_DEEPEST_RECIPE", 2)
        yield {"binding_limit": 1}


def with_rule(text, pattern, action):
    action.__name__ = "faulty"
    pipeline = fusions.Pipeline([fusions.rule(pattern)(action)])
    return fusions.optimize(parse(text), "webgpu", pipeline=pipeline)


def near_misses(child, folder):
    """Run each. Yield its report, and the reasons that it asserts."""
    for case in GOLDENS:  # `test_golden.py` checks their reasons and their values.
        text, model, flags = load(case)
        yield optimized(model, flags, folder)[1], comments(text, "refused")
    rules = [(NEGATION, op.Neg(x), *each) for each in FAULTY_RULES.items()]
    rules.append((SIGN, op.Sign(x), "the result would leave the CPU", lambda m: m.op.Tanh(m[x])))
    for text, pattern, reason, action in rules:
        report = with_rule(text, pattern, action).report
        assert not report.rewrites and any(reason in each for each in reasons(report)), reason
        yield report, [reason]
    for reason, text in TOO_LARGE.items():
        with low_limits() as options:
            result = fusions.optimize(parse(text), "webgpu", **options)
        assert any(reason in each for each in reasons(result.report)), reason
        assert_same(child, parse(text), result.model)
        yield result.report, [reason]


def test_every_refusal_has_a_near_miss(refusals, child, tmp_path):
    reached, shown, asserted = set(), set(), set()
    for report, wanted in near_misses(child, tmp_path):
        for place, reason in refusals:
            reached.add(place)
            for line in (line for line in reasons(report) if line.endswith(f": {reason}")):
                shown.add(place)
                if any(each in line for each in wanted):
                    asserted.add(place)
        refusals.clear()
    faults = [
        f"{Path(place.path).relative_to(PACKAGE)}:{place.line}: {call[:200]} "
        + ("has no `# refused:` line" if place in reached else "is never reached")
        for place, call in places()
        if place not in reached or place in shown - asserted
    ]
    assert not faults, "\n".join(faults)
