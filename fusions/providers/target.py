"""The runtimes that a model is being prepared for."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fusions.errors import OptionError, unknown
from fusions.providers import names, releases
from fusions.providers.hazard import Limits
from fusions.providers.profile import Profile
from fusions.providers.profiles import PROFILES, profile_of
from fusions.providers.releases import Release, Runtime
from fusions.providers.table_files import read_table

ADAPTERS = ("any", "nvidia", "apple")
_QUANTIZED_FROM = Release.of("1.23")


@dataclasses.dataclass(frozen=True)
class Target:
    """One or several profiles. A result must suit them all."""

    main: Profile | None = None
    """The one by which nodes are placed. None if no provider was named."""
    required: Sequence[Profile] = ()
    """The result must run on these, and be right."""
    bystanders: Sequence[Profile] = ()
    """On these it may stop with an error, but is never wrong."""
    runtimes: Sequence[Runtime] = ()
    enable_int64: bool = False
    adapter: str = "any"
    cpu_fallback: bool = True
    graph_capture: bool = False
    binding_limit: int | None = None
    """In MiB, for adapters that allow more than every one does."""
    device_only: bool = False
    """The result may have nodes that the CPU could not run in the device's place."""

    @classmethod
    def create(
        cls,
        ep: str | None,
        *,
        runtime: str | Iterable[str] = (),
        kernels: str | os.PathLike[str] | None = None,
        enable_int64: bool = False,
        adapter: str = "any",
        cpu_fallback: bool = True,
        graph_capture: bool = False,
        binding_limit: int | None = None,
        device_only: bool = False,
    ) -> "Target":
        provider = None if ep is None else names.resolve(ep)
        table = None if kernels is None else read_table(Path(kernels), provider)
        provider = provider if table is None else table.provider
        runtimes = list(map(Runtime.parse, [runtime] if isinstance(runtime, str) else runtime))
        main, required, bystanders = _profiles(provider, runtimes)
        if main is not None and table is not None:
            required = [each for each in required if each is not main]
            required.insert(0, main := dataclasses.replace(main, table=table))
        if adapter not in ADAPTERS:
            raise unknown("adapter", adapter, ADAPTERS)
        if provider != names.WEBGPU and (enable_int64 or graph_capture or device_only):
            raise OptionError("--enable-int64, --graph-capture and --device-only need --ep webgpu")
        if not (main and main.in_browsers) and (adapter != "any" or binding_limit is not None):
            raise OptionError("--adapter and --binding-limit need --ep webgpu or --ep js")
        if binding_limit is not None and binding_limit < 1:
            raise OptionError("--binding-limit is a positive number of MiB")
        if not cpu_fallback and not (main and main.has_kernels and main.provider != names.CPU):
            raise OptionError("--no-cpu-fallback needs a device provider that has a kernel table")
        cpu_fallback = cpu_fallback and not graph_capture
        enable_int64 |= graph_capture  # The runtime turns it on for graph capture.
        if graph_capture:  # No other backend replays such a model, nor an older release.
            bystanders = []
        if not cpu_fallback:
            required = [each for each in required if each.has_own_memory]
        settings = enable_int64, adapter, cpu_fallback, graph_capture, binding_limit
        return cls(main, required, bystanders, runtimes, *settings, device_only or not cpu_fallback)

    def with_quantized_weights(self) -> "Target":
        """Older releases of the CPU's provider lack those kernels, and may stop."""
        if self.provider != names.CPU or self.runtimes:
            return self
        old = [each for each in self.required if each.release and each.release < _QUANTIZED_FROM]
        required = [each for each in self.required if each not in old]
        return dataclasses.replace(self, required=required, bystanders=[*old, *self.bystanders])

    @property
    def provider(self) -> str | None:
        return None if self.main is None else self.main.provider

    @property
    def is_device(self) -> bool:
        return self.main is not None and self.main.has_own_memory

    @property
    def is_browser(self) -> bool:
        return self.main is not None and self.main.in_browsers

    @functools.cached_property
    def fallbacks(self) -> list[Profile]:
        """The CPU in each release that must run the result."""
        return [each for each in self.required if each.provider == names.CPU]

    @functools.cached_property
    def devices(self) -> list[Profile]:
        """The releases of the main provider, and of any other that a named runtime uses for it."""
        named = (each for each in self.required if each.provider != names.CPU)
        return [each for each in named if self.runtimes or each.provider == self.provider]

    @functools.cached_property
    def fragile(self) -> list[Profile]:
        """The bystander on which a node that falls back can lead to wrong values."""
        return [each for each in self.bystanders if not each.uploads_in_order][-1:]

    @property
    def uploads_in_order(self) -> bool:
        """Whether that holds wherever the result must run."""
        return all(each.uploads_in_order for each in self.required)

    def profile_for(self, provider: str) -> Profile:
        """Return the profile by which to judge a node that has this owner."""
        if self.main is not None and provider == self.provider:
            return self.main
        known = (each for each in reversed(self.required) if each.provider == provider)
        return next(known, None) or _newest(provider)

    def limits_of(self, profile: Profile) -> Limits:
        if self.binding_limit is None or profile.limits.binding_bytes is None:
            return profile.limits
        return dataclasses.replace(profile.limits, binding_bytes=self.binding_limit << 20)

    @property
    def too_new(self) -> list[Runtime]:
        """The named runtimes that are newer than any that is known."""
        newest = dict.fromkeys((releases.PYTHON, releases.WEB), PROFILES[names.CPU].releases[-1])
        newest[releases.TRANSFORMERS] = max(releases.TRANSFORMERS_JS)
        return [each for each in self.runtimes if each.release > newest[each.package]]


def _profiles(
    provider: str | None, runtimes: list[Runtime]
) -> tuple[Profile | None, list[Profile], list[Profile]]:
    """Return the main profile, the required ones and the bystanders."""
    if runtimes:
        required = list(dict.fromkeys(p for each in runtimes for p in profiles_in(each, provider)))
        devices = [each for each in required if each.provider != names.CPU] or required
        return None if provider is None else min(devices, key=_age), required, []
    cpu, native, jsep = map(_every_release, (names.CPU, names.WEBGPU, names.JS))
    supported = [*cpu, *native, *jsep]
    if provider is None:
        return None, [], supported
    main = _newest(provider)
    from_main = [each for each in native if _age(each) >= _age(main)]
    by_default = {names.WEBGPU: [*from_main, cpu[-1]], names.JS: supported, names.CPU: cpu}
    if provider not in by_default:  # No browser has this provider, or runs what was made for it.
        return main, [main, *cpu], []
    return main, by_default[provider], [p for p in supported if p not in by_default[provider]]


def profiles_in(runtime: Runtime, provider: str | None) -> Iterator[Profile]:
    """Yield the profiles that run a model for a provider in a runtime; for None, all of them."""
    cpu, native, jsep = (PROFILES[name] for name in (names.CPU, names.WEBGPU, names.JS))
    node, web = _releases_in(runtime)
    mended = _mended_in(runtime)
    yield from map(cpu.at, (*node, *web))
    if provider in (None, names.WEBGPU, names.JS):
        for release in web:
            has_native = release >= native.releases[0]
            if provider != names.WEBGPU or not has_native:
                yield jsep.at(release).without(mended)
            if provider != names.JS and has_native:
                yield native.at(release)
        if runtime.package == releases.PYTHON and provider == names.JS:
            raise OptionError(f"{runtime} has no JSEP; --ep js is for {releases.WEB}")
        if runtime.package == releases.PYTHON:  # Its plugin may be of any later release.
            first = native.at(node[0]).release or node[0]
            yield from (native.at(each) for each in native.releases if each >= first)
        elif node and provider != names.JS and node[0] >= native.releases[0]:
            yield from map(native.at, node)
    elif provider != names.CPU:
        yield profile_of(provider or "")


def _releases_in(runtime: Runtime) -> tuple[list[Release], list[Release]]:
    """Return the releases that a runtime has outside browsers, and those that it has in them."""
    if brought := _brought_by(runtime):
        return [each.node for each in brought], [web for each in brought for web in each.web]
    found = [each for each in PROFILES[names.CPU].releases if runtime.includes(each)]
    found = found or [runtime.release]
    if "-dev" in runtime.version:
        found.insert(0, found[0]._replace(minor=found[0].minor - 1))
    return (found, []) if runtime.package == releases.PYTHON else ([], found)


def _brought_by(runtime: Runtime) -> list[releases.Brought]:
    if runtime.package != releases.TRANSFORMERS:
        return []
    table = releases.TRANSFORMERS_JS
    named = [each for each in table if runtime.includes(each)]
    return [table[each] for each in named or [max(r for r in table if r < runtime.release)]]


def _mended_in(runtime: Runtime) -> frozenset[str]:
    each = [brought.mended for brought in _brought_by(runtime)]
    return each[0].intersection(*each) if each else frozenset()


def _every_release(provider: str) -> list[Profile]:
    profile = profile_of(provider)
    return [profile.at(release) for release in profile.releases] or [profile]


def _newest(provider: str) -> Profile:
    """A plugin that is ahead of ONNX Runtime's own releases has kernels that no browser has yet."""
    newest = PROFILES[names.CPU].releases[-1]
    return [each for each in _every_release(provider) if _age(each) <= newest][-1]


def _age(profile: Profile) -> Release:
    return profile.release or releases.OLDEST
