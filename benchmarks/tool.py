"""Time the command beside its peers, and on graphs of growing size."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx
from peers import PEERS
from suite import MODELS, result_path

# A child's peak counts the process that it was forked from, so a small one starts it.
_WATCH = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_LAYER = """a{i} = Add(x{i}, bias)  b{i} = Div(a{i}, root)  c{i} = Erf(b{i})  d{i} = Add(c{i}, one)
    e{i} = Mul(a{i}, d{i})  f{i} = Mul(e{i}, half)  s{i} = Shape(f{i})  r{i} = Reshape(f{i}, s{i})
    t{i} = Tanh(r{i})  x{j} = Identity(t{i})
"""


def measure(*arguments):
    """Return the wall time and peak memory of a command, or None if it fails."""
    command = [sys.executable, "-c", _WATCH, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return None
    seconds, kilobytes = map(float, done.stdout.split())
    return {"seconds": seconds, "megabytes": kilobytes * 1024 / 1e6}


def _fusions(source, result):
    return measure(sys.executable, "-m", "fusions", "optimize", source, result, "--ep", "webgpu")


def _sample(name, tool):
    source, result = MODELS[name].fetch(), result_path(name, tool)
    source.read_bytes()  # No tool pays for a cold disk.
    result.parent.mkdir(parents=True, exist_ok=True)
    for old in result.parent.glob(f"{result.name}*"):
        old.unlink()
    os.sync()
    if tool == "fusions":
        return _fusions(source, result)
    peers = Path(__file__).with_name("peers.py")
    return measure(sys.executable, peers, tool, source, result, *MODELS[name].transformers)


def beside_peers(names):
    """Also leaves each tool's result in the cache, for the other measurements."""
    for name in names:
        samples = defaultdict(list)
        for tool in ("fusions", *PEERS, *("fusions", "onnxsim") * 2):
            samples[tool] += filter(None, [_sample(name, tool)])
        ranked = {k: sorted(v, key=lambda each: each["seconds"]) for k, v in samples.items()}
        tools = {tool: spent[len(spent) // 2] if spent else None for tool, spent in ranked.items()}
        size = MODELS[name].fetch().stat().st_size
        yield {"model": name, "megabytes": size / 1e6, "tools": tools}


def scaling():
    for nodes in (20_000, 200_000):
        layers = nodes // 10
        body = "".join(_LAYER.format(i=i, j=i + 1) for i in range(layers))
        model = onnx.parser.parse_model(
            f"""<ir_version: 10, opset_import: ["" : 18]>
            g (float[N,4] x0) => (float[N,4] x{layers})
            <float[4] bias = {{1, 2, 3, 4}}, float root = {{1.4142135}}, float one = {{1}},
             float half = {{0.5}}> {{ {body} }}"""
        )
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := Path(folder, "model.onnx"))
            yield {"nodes": nodes, **_fusions(path, path)}
