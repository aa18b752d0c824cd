"""Capture releases of the runtime into the shipped tables.

    python scripts/add_release.py onnxruntime@1.33.0 onnxruntime-web@1.33.0

Name the Python package of a release before its web package. The release that is installed also
gives the signatures of the runtime's own operators, and the kernels of the installed WebGPU
plugin, which need an adapter.
"""

import json
import sys
from importlib import metadata
from pathlib import Path

from fusions.analysis import schemas
from fusions.providers import history, loaders, names
from fusions.providers.releases import PLUGIN, PYTHON, Release, Runtime, release_of_plugin
from fusions.runtime import capture, packages
from fusions.runtime.child import Child
from fusions.runtime.web import capture as web_capture
from fusions.runtime.web.browser import Browser

TABLES = Path(history.__file__).with_name("tables")
NATIVE_FROM = Release(1, 23)
"""Before it, `onnxruntime-web/webgpu` is JSEP too."""


def store(release, table):
    known = history.shipped(table.provider) or history.History(table.provider)
    path = TABLES / f"{names.short(table.provider)}.json"
    path.write_text(known.including(release, table).dumps())
    history.shipped.cache_clear()
    print(f"{path.name}: {len(table.kernels)} kernels in {release}")


def store_schemas(found):
    lines = ",\n".join(f"{json.dumps(op)}: {json.dumps(each)}" for op, each in found.items())
    Path(schemas.__file__).with_name("runtime_schemas.json").write_text(f"{{\n{lines}\n}}\n")


def add_python(runtime):
    installed = runtime.version == metadata.version(PYTHON)
    with Child(None if installed else packages.python_package(runtime.version)) as child:
        store(runtime.release, child(capture.kernel_table, names.CPU))
        every = loaders.loaders() | {runtime.release: child(capture.loader)}
        (TABLES / "loaders.json").write_text(loaders.dumps(every))
        loaders.loaders.cache_clear()
        if installed:
            plugin = release_of_plugin(metadata.version(PLUGIN))
            store(plugin, child(capture.kernel_table, names.WEBGPU))
            store_schemas(child(capture.own_schemas))


def add_web(runtime):
    native, opset = history.shipped(names.WEBGPU), loaders.loaders()[runtime.release].opset
    like, source = native.table(native.releases[-1]), {runtime.package: runtime.version}
    with Browser(packages.web_package(runtime.version), patience=300) as browser:
        for provider in (names.JS, names.WEBGPU):
            if provider == names.JS or runtime.release >= NATIVE_FROM:
                table = web_capture.kernel_table(browser, provider, source, like, opset)
                store(runtime.release, table)


if __name__ == "__main__":
    for each in map(Runtime.parse, sys.argv[1:]):
        (add_python if each.package == PYTHON else add_web)(each)
