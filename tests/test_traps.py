"""Models that tempt an optimizer into a wrong rewrite, and other people's test models."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import as_input, assert_close, run
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases
from traps import check

import fusions
from fusions.analysis.operators import RANDOM
from fusions.errors import RunError

TRAPS = sorted((Path(__file__).parent / "traps" / "cases").glob("*.onnxtxt"))
RUNTIME_IR_VERSION = 13


@pytest.mark.parametrize("ep", ["webgpu", "cpu", None])
@pytest.mark.parametrize("case", TRAPS, ids=lambda case: case.stem)
def test_trap(case, ep, tmp_path):
    check.check(case, lambda source, result: fusions.optimize(source, ep).save(result), tmp_path)


def holds(child, name, model, feed, ep):
    """Check one model. Return False if the runtime cannot give the original's values to compare."""
    draws = [node for node in model.graph.node if node.op_type in RANDOM]
    for node in (node for node in draws if "seed" not in [each.name for each in node.attribute]):
        if node.op_type != "Dropout" or len(node.input) == 3:
            seed = 1 if node.op_type == "Dropout" else 1.0
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    result = fusions.optimize(model, ep).model
    assert not fusions.optimize(result, ep).report.rewrites, f"{name}: a second run changes it"
    try:
        first, second = run(child, model, [feed, feed])
        assert_close([first], run(child, model, [feed]) if draws else [second])
    except (RunError, AssertionError):
        return False
    try:
        assert_close([first], run(child, result, [feed]))
    except (RunError, AssertionError) as error:
        raise AssertionError(f"{name}: {error}") from None
    return True


@pytest.mark.extended
@pytest.mark.parametrize("ep", ["webgpu", "js"])
def test_the_onnx_packages_own_cases(ep, child):
    with warnings.catch_warnings(action="ignore"):
        cases = [*node_cases.collect_testcases(None), *model_cases.collect_testcases()]
    compared = 0
    for case in (case for case in cases if case.model is not None):
        case.model.ir_version = min(case.model.ir_version, RUNTIME_IR_VERSION)
        given = zip(case.model.graph.input, case.data_sets[0][0])
        feed = {info.name: as_input(each) for info, each in given}
        compared += holds(child, case.name, case.model, feed, ep)
    assert compared > 1500


@pytest.mark.extended
@pytest.mark.parametrize("ep", ["webgpu", "cpu"])
def test_onnx_runtimes_optimizer_models(ep, ort_suite, child):
    paths = sorted(ort_suite.glob("models/**/*.onnx"))
    assert paths
    for path in paths:
        model, rng, feed = onnx.load(path), np.random.default_rng(0), {}
        defaults = {tensor.name for tensor in model.graph.initializer}
        for info in (info for info in model.graph.input if info.name not in defaults):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            shape = [d.dim_value if d.dim_value > 0 else 2 for d in info.type.tensor_type.shape.dim]
            feed[info.name] = np.asarray(
                rng.uniform(0.1, 1, shape) if dtype.kind == "f" else np.ones(shape), dtype
            )
        assert holds(child, path.name, model, feed, ep), path.name
