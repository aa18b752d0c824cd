"""Build small models from text, run them on ONNX Runtime, and compare the results."""

import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from fusions.errors import RunError
from fusions.providers.names import CPU
from fusions.runtime import session
from fusions.runtime.compare import difference
from fusions.runtime.feeds import Sizes, make_feed
from fusions.runtime.runner import Setup

ROOT = Path(__file__).parent.parent
SIZES = (Sizes(1, 1, 5, 8), Sizes(2, 8, 0, 6), Sizes(3, 40, 3, 9))


def parse(text, opset=17):
    """Read ONNX text. An input whose name starts with `W` becomes a seeded weight."""
    if "ir_version" not in text:
        text = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}'
    model = onnx.parser.parse_model(text)
    for info in [each for each in model.graph.input if each.name.startswith("W")]:
        shape = [dim.dim_value for dim in info.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        rng = np.random.default_rng(zlib.crc32(info.name.encode()))
        if dtype.kind in "iu":
            content = rng.integers(0, 256 if dtype.itemsize == 1 else 4, shape)
        elif info.name.startswith("Wpos"):
            content = rng.uniform(0.5, 1.5, shape)
        else:
            content = rng.standard_normal(shape) / np.sqrt(shape[0] if len(shape) > 1 else 2)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(content.astype(dtype), info.name)
        )
        model.graph.input.remove(info)
    return model


def feeds_for(model, sizes=SIZES):
    interface = onnx.ModelProto(ir_version=10, opset_import=model.opset_import, graph=model.graph)
    loaded = ir.from_proto(interface)
    return [make_feed(loaded, each, seed) for seed, each in enumerate(sizes)]


def run(child, model, feeds=None, provider=CPU, *, optimize=False, **setup):
    """Return each feed's outputs, and raise if any run fails."""
    feeds = feeds_for(model) if feeds is None else feeds
    how = Setup(provider, optimize, **setup)
    outcomes = child(session.run, model.SerializeToString(), how, feeds)
    for outcome in outcomes:
        if isinstance(outcome, RunError):
            raise outcome
    return outcomes


def assert_close(wanted, got, tolerance=None):
    for want, have in zip(wanted, got, strict=True):
        assert list(want) == list(have)
        for name in want:
            fault = difference(want[name], have[name], tolerance)[1]
            assert fault is None, f"output {name} {fault}"


def npm_install(package, folder):
    line = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, package]
    subprocess.run(line, check=True)
    return folder


def uses_fp16(model):
    text = onnx.printer.to_text(model)
    return "float16" in text or "to: int = 10" in text


def tolerance_for(model):
    """Small models are held to a tenth of what `verify` allows in fp32."""
    return 2e-2 if uses_fp16(model) else 1e-4


def assert_same(child, original, result, provider=CPU, feeds=None, **setup):
    """The original on the CPU, unoptimized, is the truth; the result runs as users run it."""
    feeds = feeds_for(original) if feeds is None else feeds
    got = run(child, result, feeds, provider, optimize=True, **setup)
    assert_close(run(child, original, feeds), got, tolerance_for(original))


def command(*arguments, **options):
    line = [sys.executable, "-m", "fusions", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **options)


def saved(model, path):
    onnx.save(model, path)
    return path


def as_input(given):
    """Return an input of one of the onnx package's cases as the runtime takes it."""
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.generic) else given
