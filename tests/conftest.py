import os
from pathlib import Path

import pytest

from fusions.errors import RunError
from fusions.providers.names import WEBGPU
from fusions.runtime import session
from fusions.runtime.child import Child

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite golden expectations")
    parser.addoption("--fuzz-minutes", type=float, default=0, help="run each fuzzer this long")


def unavailable(reason):
    """Skip for a user, who may lack a GPU or a browser. CI has both, so there it is a failure."""
    (pytest.fail if os.environ.get("FUSIONS_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def child():
    with Child() as worker:
        yield worker


@pytest.fixture(scope="session")
def webgpu(child):
    """A worker in which the real WebGPU provider has run a model."""
    from helpers import parse, run

    try:
        run(child, parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), provider=WEBGPU)
        child(session.check_available, WEBGPU)
    except RunError as error:
        unavailable(f"WebGPU cannot run here: {error}")
    return child


@pytest.fixture(scope="session")
def ort_suite():
    """A copy of ONNX Runtime's optimizer test models, which this project does not contain."""
    folder = os.environ.get("FUSIONS_ORT_SUITE")
    if not folder:
        pytest.skip("FUSIONS_ORT_SUITE does not name a folder of ONNX Runtime's test models")
    return Path(folder)
