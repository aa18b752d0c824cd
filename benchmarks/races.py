"""What is timed against what. Each function yields the races of one table."""

import dataclasses

import conversions
from latency import Race
from peers import PEERS
from suite import ARCHITECTURES, DECODE, MODELS, OTHERS, SUITE, result_path

import fusions
from fusions import allowlists
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime.feeds import Sizes
from fusions.runtime.runner import Setup

GPU = Setup(WEBGPU)
_LONG = {"512 tokens": Sizes(tokens=512, padded=False), "batch 8": Sizes(batch=8, tokens=128)}
_GENERATE = {
    "prefill 512": Sizes(tokens=512, padded=False),
    "batch 8": dataclasses.replace(DECODE, batch=8),
}
MORE_SIZES = {
    "minilm": _LONG,
    "distilbert": _LONG,
    "t5-encoder": _LONG,
    "vit14": {"batch 8": Sizes(batch=8)},
    "distilgpt2": {**_GENERATE, "cache 1,023": Sizes(past=1023, padded=False)},
    "smollm": {**_GENERATE, "cache 1,024": Sizes(past=1024, padded=False)},
}

_NVIDIA = {"adapter": "nvidia", "runtime": "onnxruntime-web@1.31"}


def _ours(name, setup=GPU, **options):
    return fusions.optimize(MODELS[name].fetch(), setup.provider, **options).model, setup


def _rivals(name, setup=GPU):
    """The original, and the result of each peer that gave one."""
    paths = {"original": MODELS[name].fetch(), **{p: result_path(name, p) for p in PEERS}}
    return {label: (path, setup) for label, path in paths.items() if path.exists()}


def _against_peers(name, sizes=None):
    entries = _rivals(name) | {"fusions": _ours(name), "nvidia": _ours(name, **_NVIDIA)}
    return Race(name, entries, sizes or {"usual": MODELS[name].sizes})


def suite():
    return map(_against_peers, SUITE)


def sizes():
    for name, more in MORE_SIZES.items():
        yield dataclasses.replace(_against_peers(name, more), rounds=4)


def others():
    return map(_against_peers, OTHERS)


def first():
    """Each sample is a race of its own, and so has a new browser."""
    for name, model in SUITE.items():
        pair = {"onnxslim": _rivals(name)["onnxslim"], "fusions": _ours(name)}
        for label in [*pair] * 3:
            yield Race(name, {label: pair[label]}, {"usual": model.sizes}, rounds=1)


def architectures():
    for name, model in ARCHITECTURES.items():
        ours = {"fusions": _ours(name), "device-only": _ours(name, device_only=True)}
        yield Race(name, _rivals(name) | ours, {"usual": model.sizes})


def dtypes():
    """The results of `run.py conversions`."""
    for name in conversions.NAMES:
        paths = {tool: conversions.path_of(name, tool) for tool in conversions.TOOLS}
        entries = {tool: (path, GPU) for tool, path in paths.items() if path.exists()}
        yield Race(name, entries, {"usual": DECODE})


def _labelled(**tools):
    return {label: (conversions.path_of("smollm", tool), GPU) for label, tool in tools.items()}


def builder():
    """A token at each precision."""
    for dtype in ("fp32", "q4f16"):
        ours = f"fusions-{dtype}"
        entries = _labelled(fusions=ours, unpadded=f"{ours}-unpadded", builder=f"builder-{dtype}")
        sizes = {"usual": DECODE, "cache 1,023": Sizes(past=1023, padded=False)}
        yield Race(dtype, entries, sizes, rounds=16)


def prompt():
    ours = _labelled(last="fusions-q4f16-last", both="fusions-q4f16-both")
    theirs = _labelled(builder="builder-q4f16", pruned="builder-q4f16-last")
    yield Race("q4f16", ours | theirs, {"512 tokens": _GENERATE["prefill 512"]}, rounds=4)


def capture():
    fixed = {"batch_size": 1, "sequence_length": 128}
    setup = Setup(WEBGPU, graph_capture=True)
    ours = _ours("minilm", setup, dims=fixed, graph_capture=True, **_NVIDIA)
    yield Race("minilm", _rivals("minilm") | {"fusions": ours}, {"usual": SUITE["minilm"].sizes})


def cpu():
    for name, model in SUITE.items():
        setup = Setup(CPU)
        entries = _rivals(name, setup) | {"fusions": _ours(name, setup)}
        yield Race(name, entries, {"usual": model.sizes})


def gelu():
    """Gelu and BiasGelu alone, with the runtime's own two fusions turned off."""
    setup = Setup(WEBGPU, disabled_optimizers=("GeluFusionL2", "BiasGeluFusion"))
    entries = {
        "original": (SUITE["vit14"].fetch(), setup),
        "fusions": _ours("vit14", setup, only=["GeluFusion", "BiasGeluFusion"]),
    }
    yield Race("vit14", entries, {"usual": SUITE["vit14"].sizes}, 20)


def passes():
    """Leave out each pass on the first of these models that it changes."""
    untried = {*allowlists.LEVEL_1, *allowlists.LEVEL_2}
    for name in ("minilm", "t5-encoder", "distilgpt2", "dinov2", "smollm"):
        whole = fusions.optimize(SUITE[name].fetch(), WEBGPU)
        fired = sorted(untried & whole.report.rewrites.keys())
        untried -= set(fired)
        entries = {"fusions": (whole.model, GPU), **{p: _ours(name, skip=[p]) for p in fired}}
        entries["nothing"] = _ours(name)  # The same model again, which shows the noise.
        yield Race(name, entries, {"usual": SUITE[name].sizes}, 60)


_AGAINST_PEERS = suite, sizes, others, first, architectures, capture, cpu
GROUPS = {each.__name__: each for each in (*_AGAINST_PEERS, dtypes, builder, prompt, gelu, passes)}
