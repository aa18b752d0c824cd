"""Small exports of today's architectures, as the real WebGPU provider runs them."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
from conftest import unavailable
from helpers import ROOT

import fusions
from fusions import files
from fusions.providers.names import WEBGPU
from fusions.runtime import trace
from fusions.runtime.feeds import Sizes, make_feed
from fusions.runtime.runner import Setup

pytestmark = pytest.mark.extended

NAMES = ["gemma3", "qwen3-fp16", "bloom", "modernbert", "roberta-fp16", "clip-dynamo", "swin"]
NAMES += ["sam-decoder", "unet"]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    if not all(map(find_spec, ("torch", "optimum", "diffusers"))):
        unavailable("exporting needs the extra `export`")
    folder = tmp_path_factory.mktemp("architectures")
    script = ROOT / "benchmarks" / "architectures.py"
    subprocess.run([sys.executable, script, folder, "small", *NAMES], check=True)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_the_work_stays_on_the_device_and_is_fused(name, exports, webgpu, tmp_path):
    source, result = exports / name / "model.onnx", tmp_path / "result.onnx"
    fusions.optimize(source, "webgpu").save(result)
    for ep in ("cpu", "webgpu"):
        assert fusions.verify(source, result, ep)
    feed = make_feed(files.load(source), Sizes(2, 40, 5))
    before, after = (trace.execution(webgpu, at, Setup(WEBGPU), feed) for at in (source, result))
    assert after.ops["MemcpyToHost"] == after.ops["Softmax"] == 0
    assert after.ops["MemcpyFromHost"] <= 1
    assert after.nodes - after.cpu_nodes < before.nodes - before.cpu_nodes


def test_device_only_kernels_keep_images_channels_last(exports, webgpu, tmp_path):
    source, result = exports / "unet" / "model.onnx", tmp_path / "result.onnx"
    fusions.optimize(source, "webgpu", device_only=True, verify=True).save(result)
    feed = make_feed(files.load(source), Sizes())
    before, after = (trace.execution(webgpu, at, Setup(WEBGPU), feed) for at in (source, result))
    assert after.ops["GroupNorm"] == before.ops["InstanceNormalization"]
    assert after.ops["Transpose"] * 10 < before.ops["Transpose"]
