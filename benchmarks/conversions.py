"""Convert language models with `--dtype` and with the usual tools, and compare size and error."""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from suite import MODELS, result_path
from tool import measure

from fusions import files
from fusions.conventions import IDS, LOGITS
from fusions.errors import RunError
from fusions.lossy.cost import cost_of
from fusions.lossy.samples import Writer
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime.local import Local
from fusions.runtime.runner import Setup

NAMES = ("smollm", "distilgpt2")
OURS = ("fp32", "fp16", "q8f16", "q4f16")
TOOLS = (*(f"fusions-{dtype}" for dtype in OURS), "runtime-fp16", "runtime-q4f16", "builder-q4f16")
TEXTS, TOKENS = 4, 128


def path_of(name, tool):
    return result_path(name, tool).with_suffix("") / "model.onnx"


def _command(name, tool):
    """The builder needs transformers 5, which `BUILDER_PYTHON` may name another Python for."""
    maker, dtype = tool.split("-")
    source, result = MODELS[name].fetch(), path_of(name, tool)
    if maker == "builder":
        flags = "-p", "int4", "-e", "webgpu", "--extra_options", "hf_token=false"
        python, builder = (
            os.environ.get("BUILDER_PYTHON", sys.executable),
            "onnxruntime_genai.models.builder",
        )
        cache = result.parents[1] / "builder-cache"
        return (
            python,
            "-m",
            builder,
            "-m",
            MODELS[name].source,
            "-o",
            result.parent,
            "-c",
            cache,
            *flags,
        )
    if maker == "runtime":
        return sys.executable, Path(__file__).with_name("peers.py"), dtype, source, result
    return (
        sys.executable,
        "-m",
        "fusions",
        "optimize",
        source,
        result,
        "--ep=webgpu",
        f"--dtype={dtype}",
    )


def _prose(name):
    """Python's language reference, which no calibration has seen."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(MODELS[name].fetch().with_name("tokenizer.json")))
    text = " ".join(" ".join(topics[key] for key in ("objects", "naming")).split())
    return np.reshape(tokenizer.encode(text).ids[: TEXTS * TOKENS], (TEXTS, 1, TOKENS))


def _logits(path, provider, prose):
    model = files.load(path)
    for value in (each for each in model.graph.inputs if each.name != IDS):
        if len(value.shape) == 4 and not isinstance(value.shape[3], int):  # The builder's.
            value.shape = type(value.shape)([*value.shape[:3], 64])
    with Local() as runner:
        runs = runner.outcomes(path, Setup(provider), list(map(Writer.of(model).feed, prose)))
    return None if any(isinstance(run, RunError) for run in runs) else [r[LOGITS] for r in runs]


def compare(names):
    """Also leaves each result in the cache, for the race `dtypes`."""
    for name in names:
        prose = _prose(name)
        truth = _logits(MODELS[name].fetch(), CPU, prose)
        for tool in TOOLS:
            (path := path_of(name, tool)).parent.mkdir(parents=True, exist_ok=True)
            if (spent := measure(*_command(name, tool))) is None:
                continue
            size = sum(each.stat().st_size for each in path.parent.glob("model.onnx*"))
            row = {"model": name, "tool": tool, "size": size / 1e6, **spent}
            # The builder's attention is wrong on software adapters from 32 tokens on.
            for provider in (CPU,) if tool.startswith("builder") else (CPU, WEBGPU):
                if (logits := _logits(path, provider, prose)) is not None:
                    cost = cost_of(LOGITS, truth, logits)
                    row[provider] = cost.kl, cost.top_token
            yield row
