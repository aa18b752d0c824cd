"""Run results on the real package of a release, and hold them to what their reports promise."""

import dataclasses
import functools
import re
from typing import NamedTuple

import models
import onnx
from helpers import ROOT, feeds_for, parse, tolerance_for

import fusions
from fusions.errors import RunError
from fusions.providers import names
from fusions.providers.profiles import PROFILES
from fusions.providers.releases import PYTHON, WEB, Release
from fusions.runtime import session
from fusions.runtime.compare import difference
from fusions.runtime.feeds import Sizes
from fusions.runtime.runner import Setup

SIZES = (Sizes(1, 1, 0, 8), Sizes(2, 1, 5, 12), Sizes(2, 24, 0, 16), Sizes(3, 40, 3, 9))
"""Every batch of more than one is padded."""
DEFAULTS = (None, "cpu", "js", "webgpu")


class Backend(NamedTuple):
    package: str
    release: Release
    provider: str

    @property
    def runtime(self):
        return f"{self.package}@{self.release}"

    def __str__(self):
        return f"{self.runtime}-{names.short(self.provider)}"


def backends():
    """Return every backend of every known release, with those of one package together."""
    cpu, jsep, native = (PROFILES[each].releases for each in (names.CPU, names.JS, names.WEBGPU))
    found = [Backend(PYTHON, release, names.CPU) for release in cpu]
    found.append(Backend(PYTHON, cpu[-1], names.WEBGPU))
    for release in jsep:
        providers = (names.CPU, names.JS, *([names.WEBGPU] if release in native else []))
        found += [Backend(WEB, release, provider) for provider in providers]
    return found


@dataclasses.dataclass(eq=False)
class Case:
    name: str
    model: onnx.ModelProto
    dims: dict[str, int] = dataclasses.field(default_factory=dict)
    sizes: tuple[Sizes, ...] = SIZES
    assume: tuple[str, ...] = ()

    def optimized(self, ep, **options):
        return fusions.optimize(self.model, ep, dims=self.dims, assume=self.assume, **options)

    @functools.cached_property
    def defaults(self):
        return {ep: self.optimized(ep) for ep in DEFAULTS}

    @functools.cached_property
    def truth(self):
        """The feeds that the original takes, each with its outputs on the installed CPU."""
        feeds = feeds_for(self.model, [dataclasses.replace(s, named=self.dims) for s in self.sizes])
        outcomes = session.run(self.model.SerializeToString(), Setup(optimize=False), feeds)
        return [pair for pair in zip(feeds, outcomes) if not isinstance(pair[1], RunError)]

    @functools.cached_property
    def tolerance(self):
        return tolerance_for(self.model)


@functools.cache
def whole_models():
    return [
        Case("encoder", models.encoder()),
        Case("encoder of 24 tokens", models.encoder(layers=1), {"sequence": 24}),
        Case("encoder of 64 tokens", models.encoder(layers=1), sizes=(Sizes(1, 64, 0, 8),)),
        Case("decoder", models.decoder()),
        Case("convolutional", models.convolutional()),
    ]


@functools.cache
def fast_decoders():
    unpadded = [
        Sizes(*each, padded=False) for each in ((1, 1, 0), (1, 1, 70), (1, 40, 3), (2, 1, 5))
    ]
    return [
        Case("deep decoder", models.deep_decoder(), sizes=(*unpadded[:2], SIZES[1])),
        Case("unpadded decoder", models.decoder(1), sizes=tuple(unpadded), assume=("no-padding",)),
    ]


@functools.cache
def goldens():
    texts = {path.stem: path.read_text() for path in sorted(ROOT.glob("tests/golden/*.onnxtxt"))}
    return [
        Case(name, parse(text), {dim: int(n) for dim, n in re.findall(r"--dim (\w+)=(\d+)", text)})
        for name, text in texts.items()
    ]


class Fault(NamedTuple):
    stops: bool
    text: str


def broken_promises(case, backend, runner):
    """Describe each way in which a result of one model fails its user on a backend."""
    faults_of = _judge(case, backend, runner)
    ep = names.short(backend.provider)
    aimed = case.optimized(ep, runtime=backend.runtime)
    results = {f"--ep {ep}": result for ep, result in case.defaults.items()} | {"--runtime": aimed}
    for flags, result in results.items():
        must_run = result is aimed or is_promised(result.report, backend)
        for index, fault in enumerate(faults_of(result.model)):
            if fault is None or (fault.stops and not must_run):
                continue
            own = faults_of(case.model)[index]
            if own is None or (own.stops and not fault.stops):
                shapes = [list(each.shape) for each in case.truth[index][0].values()][:3]
                yield f"{case.name}, {flags}, inputs {shapes}: {fault.text}"
                break


def is_promised(report, backend):
    """Return whether a default result is to run on a backend, rather than only not be wrong."""
    if report.provider in (None, names.JS):
        return True
    if report.provider == names.CPU:
        return backend.provider == names.CPU
    warned = any(
        PROFILES[backend.provider].title in note for note in (*report.notes, *report.checks)
    )
    return not warned and backend.release >= Release.of(report.oldest_runtime or "1.0")


def _judge(case, backend, runner):
    """Return a function that gives a model's fault on each feed. Equal graphs run only once."""
    feeds, wanted = zip(*case.truth)

    @functools.cache
    def run(encoded):
        outcomes = runner.outcomes(encoded, Setup(backend.provider, keep_device=True), feeds)
        return [_fault(want, got, case.tolerance) for want, got in zip(wanted, outcomes)]

    return lambda model: run(_without_notes(model))


def _without_notes(model):
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    for part in (bare, *bare.graph.node):
        part.ClearField("metadata_props")
    return bare.SerializeToString()


def _fault(wanted, got, tolerance):
    if isinstance(got, RunError):
        return Fault(True, f"it stops: {got}")
    for name in wanted:
        if text := difference(wanted[name], got[name], tolerance)[1]:
            return Fault(False, f"output {name} {text}")
    return None
