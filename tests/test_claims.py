"""The analysis is held to real runs of every operator, over its attributes."""

import warnings

import numpy as np
import onnx
import pytest
from claims import check_claims
from helpers import as_input, run
from onnx.backend.test.case import node as node_cases

from fusions.analysis.shapes import SHAPE_RULES
from fusions.analysis.standard import AGREED
from fusions.errors import RunError
from fusions.probe.dice import Dice
from fusions.probe.generator import Generator
from fusions.providers.target import Target

GENERATOR = Generator(Target.create("cpu").main.whole_table(), 23, fp16=False)
RUNTIME_IR_VERSION = 13


def claims_of(child, model, feed):
    """Return how many claims hold, or None if the runtime rejects the model."""
    try:
        (outputs,) = run(child, model, [feed])
    except RunError:
        return None
    try:
        return check_claims(model, feed, outputs)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{onnx.printer.to_text(model)[:2000]}") from None


@pytest.mark.parametrize("kind", sorted({*GENERATOR.kinds} & {*SHAPE_RULES, *AGREED}))
def test_generated_nodes(kind, child):
    count = 150 if "Conv" in kind or "Pool" in kind or kind in ("Resize", "Slice", "Pad") else 12
    cases = (GENERATOR.case(kind, Dice(f"{kind} {n}")) for n in range(count))
    assert sum(claims_of(child, each.truth or each.model, each.feed()) or 0 for each in cases)


def test_the_standards_own_cases(child):
    """They reach the operators for which the probe has no form."""
    with warnings.catch_warnings(action="ignore"):
        cases = [each for each in node_cases.collect_testcases(None) if each.model is not None]
    seen = set()
    for case in (case for case in cases if len(case.model.graph.node) == 1):
        given = list(map(as_input, case.data_sets[0][0]))
        if not all(isinstance(each, np.ndarray) for each in given):
            continue
        model = onnx.ModelProto(ir_version=RUNTIME_IR_VERSION)
        model.graph.CopyFrom(case.model.graph)
        model.opset_import.extend(case.model.opset_import)
        model.opset_import[0].version = min(model.opset_import[0].version, 25)
        feed = dict(zip((each.name for each in model.graph.input), given))
        for info in [each for each in model.graph.input[1:] if feed[each.name].size <= 16]:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(feed.pop(info.name), info.name)
            )
            model.graph.input.remove(info)
        if claims_of(child, model, feed) is not None:
            seen.add(model.graph.node[0].op_type)
    assert len(seen) > 150 and AGREED - seen - {*GENERATOR.kinds} <= {"Constant", "Dropout"}
