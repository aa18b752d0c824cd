import os
from importlib import metadata
from pathlib import Path

import dawn
import pytest

from fusions.errors import RunError
from fusions.providers import history
from fusions.providers.names import CPU, JS, WEBGPU
from fusions.providers.releases import PLUGIN, PYTHON, WEB, release_of_plugin
from fusions.providers.target import Target
from fusions.runtime import packages, session
from fusions.runtime.child import Child
from fusions.runtime.local import Local
from fusions.runtime.web.browser import Browser
from fusions.runtime.web.chromium import command

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite golden expectations")
    parser.addoption("--all-releases", action="store_true", help="run the whole release matrix")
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
def plugin_runtime(webgpu):
    """The `runtime` that places nodes by the kernels of the installed plugin."""
    return f"{PYTHON}@{release_of_plugin(metadata.version(PLUGIN))}"


@pytest.fixture(scope="session")
def older_plugin(webgpu):
    """A `Runner` on the plugin whose kernels default results are placed by."""
    version = captured(WEBGPU, PLUGIN)[str(Target.create("webgpu").main.release)]
    with Local(packages.python_package(version, PLUGIN)) as runner:
        yield runner


@pytest.fixture(scope="session")
def chromium():
    """The command that starts the installed browser."""
    try:
        return command()
    except RunError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def dawn_installation(tmp_path_factory):
    from helpers import npm_install

    return npm_install("webgpu", tmp_path_factory.mktemp("dawn"))


@pytest.fixture(scope="session")
def runner_of(request):
    """`runner_of("onnxruntime-web@1.23")` gives a `Runner` on the real package of a release.

    A minor release stands for the patch that its table was captured from. Packages are fetched,
    so a test that uses this is `extended`. `in_node` takes Dawn in place of Chromium. Asking for
    one release of onnxruntime-web closes those before.
    """
    runners = {}

    def start(package, version, in_node):
        if package != WEB:
            version = captured(CPU, PYTHON).get(version, version)
            is_installed = version == metadata.version(PYTHON)
            return Local(None if is_installed else packages.python_package(version))
        for other in [key for key in runners if key[0] == WEB and key[1] != version]:
            runners.pop(other).close()
        folder = packages.web_package(captured(JS, WEB).get(version, version))
        if in_node:
            return dawn.runner(request.getfixturevalue("dawn_installation"), folder)
        request.getfixturevalue("chromium")
        return Browser(folder, patience=120)

    def runner(name, in_node=False):
        if (key := (*name.split("@"), in_node)) not in runners:
            runners[key] = start(*key)
        return runners[key]

    yield runner
    for each in runners.values():
        each.close()


def captured(provider, package):
    """Map each known minor release of a package to the version that was captured."""
    sources = history.shipped(provider).sources
    return {release: each[package] for release, each in sources.items() if package in each}


@pytest.fixture(scope="session")
def ort_suite():
    """A copy of ONNX Runtime's optimizer test models, which this project does not contain."""
    folder = os.environ.get("FUSIONS_ORT_SUITE")
    if not folder:
        pytest.skip("FUSIONS_ORT_SUITE does not name a folder of ONNX Runtime's test models")
    return Path(folder)
