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
_UNPADDED = "--adapter=nvidia", "--runtime=onnxruntime-web@1.31", "--assume=no-padding"
TOOLS = {
    **{f"fusions-{dtype}": () for dtype in ("fp32", "fp16", "q8f16", "q4f16")},
    "runtime-fp16": (),
    "runtime-q4f16": (),
    "builder-q4f16": (),
}
VARIANTS = {
    "builder-fp32": (),
    "builder-q4f16-last": ("prune_lm_head=true",),
    "fusions-q4f16-last": ("--last-token",),
    "fusions-fp32-unpadded": _UNPADDED,
    "fusions-q4f16-unpadded": _UNPADDED,
    "fusions-q4f16-both": (*_UNPADDED, "--last-token"),
}
"""Each is named for its maker and its type, and has these flags. The variants are for smollm."""
TEXTS, TOKENS = 4, 128


def path_of(name, tool):
    return result_path(name, tool).with_suffix("") / "model.onnx"


def _command(name, tool):
    """The builder needs transformers 5, which `BUILDER_PYTHON` may name another Python for."""
    (maker, dtype, *_), flags = tool.split("-"), (TOOLS | VARIANTS)[tool]
    source, result = MODELS[name].fetch(), path_of(name, tool)
    if maker == "runtime":
        return sys.executable, Path(__file__).with_name("peers.py"), dtype, source, result
    if maker == "fusions":
        line = "-m", "fusions", "optimize", source, result, "--ep=webgpu", f"--dtype={dtype}"
        return sys.executable, *line, *flags
    python = os.environ.get("BUILDER_PYTHON", sys.executable)
    line = "-m", "onnxruntime_genai.models.builder", "-m", MODELS[name].source, "-e", "webgpu"
    places = "-o", result.parent, "-c", result.parents[1] / "builder-cache"
    precision = "-p", dtype.replace("q4f16", "int4")
    return python, *line, *places, *precision, "--extra_options", "hf_token=false", *flags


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


def convert(name, tool, prose, truth):
    (path := path_of(name, tool)).parent.mkdir(parents=True, exist_ok=True)
    if (spent := measure(*_command(name, tool))) is None:
        return None
    size = sum(each.stat().st_size for each in path.parent.glob("model.onnx*"))
    row = {"model": name, "tool": tool, "size": size / 1e6, **spent}
    # The flash kernel is wrong on software adapters from 32 tokens on.
    takes_flash = tool.startswith("builder") or _UNPADDED[0] in VARIANTS.get(tool, ())
    for provider in (CPU,) if takes_flash else (CPU, WEBGPU):
        if (logits := _logits(path, provider, prose)) is not None:
            cost = cost_of(LOGITS, [each[:, -logits[0].shape[1] :] for each in truth], logits)
            row[provider] = cost.kl, cost.top_token
    return row


def compare(names):
    """Also leaves each result in the cache, for the races `dtypes`, `builder` and `prompt`."""
    for name in names:
        prose = _prose(name)
        truth = _logits(MODELS[name].fetch(), CPU, prose)
        tools = [*TOOLS, *(VARIANTS if name == NAMES[0] else ())]
        yield from filter(None, (convert(name, tool, prose, truth) for tool in tools))
