"""Releases of ONNX Runtime, and the packages in which people get them."""

import re
from typing import NamedTuple

from fusions.errors import OptionError, unknown

PYTHON, WEB, TRANSFORMERS = "onnxruntime", "onnxruntime-web", "transformers.js"
PLUGIN = "onnxruntime-ep-webgpu"
_PACKAGES = {name: name for name in (PYTHON, WEB, TRANSFORMERS)}
_PACKAGES |= {"onnxruntime-node": PYTHON, "@huggingface/transformers": TRANSFORMERS}


class Release(NamedTuple):
    """A minor release. What any of its patches gets wrong counts for all of them."""

    major: int
    minor: int

    @classmethod
    def of(cls, version: str) -> "Release":
        major, minor = version.split(".")[:2]
        return cls(int(major), int(minor))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Release(1, 20)


def release_of_plugin(version: str) -> Release:
    """The plugin has numbers of its own, and can be ahead of the newest ONNX Runtime."""
    return Release(1, 27 + Release.of(version).minor)


class Span(NamedTuple):
    """The releases from `first` to `last`; without an end, all later ones too."""

    first: str | None = None
    last: str | None = None

    def covers(self, release: Release | None) -> bool:
        if release is None:
            return True
        first, last = (Release.of(end) if end else release for end in self)
        return first <= release <= last

    def __str__(self) -> str:
        if self.first and self.last:
            return self.first if self.first == self.last else f"{self.first} to {self.last}"
        if self.first or self.last:
            return f"from {self.first}" if self.first else f"up to {self.last}"
        return "all releases"


class Brought(NamedTuple):
    """The runtimes inside a release of Transformers.js."""

    node: Release
    web: tuple[Release, ...]
    """A development build lies between two releases, and may have the faults of either."""
    mended: frozenset[str] = frozenset()
    """The hazards of the earlier one that the build is known not to have."""


def _brought(node: str, *web: str, mended: tuple[str, ...] = ()) -> Brought:
    return Brought(Release.of(node), tuple(map(Release.of, web)), frozenset(mended))


TRANSFORMERS_JS = {
    Release(3, 3): _brought("1.20", "1.20", "1.21"),
    Release(3, 4): _brought("1.20", "1.21", "1.22", mended=("overrun-scores",)),
    Release(3, 5): _brought("1.21", "1.21", "1.22", mended=("overrun-scores",)),
    Release(4, 0): _brought("1.24", "1.24", "1.25"),
    Release(4, 1): _brought("1.24", "1.25", "1.26"),
    Release(4, 3): _brought("1.30", "1.30", "1.31"),
    Release(4, 4): _brought("1.31", "1.31"),
}
"""Each entry holds until the next. The last is the newest release that is known."""


class Runtime(NamedTuple):
    """What `--runtime` names."""

    package: str
    version: str

    @classmethod
    def parse(cls, text: str) -> "Runtime":
        name, _, version = text.rpartition("@")
        if not name or not re.fullmatch(r"\d+(\.\d+(\.\d+(-[\w.-]+)?)?)?", version):
            raise OptionError(f"a runtime is NAME@VERSION, such as {WEB}@1.23.2; not {text!r}")
        if name.lower() not in _PACKAGES:
            raise unknown("runtime", name, _PACKAGES)
        runtime = cls(_PACKAGES[name.lower()], version)
        oldest = min(TRANSFORMERS_JS) if runtime.package == TRANSFORMERS else OLDEST
        if not runtime.includes(oldest) and runtime.release < oldest:
            raise OptionError(f"{text} is too old; {runtime.package} is supported from {oldest}")
        return runtime

    @property
    def release(self) -> Release:
        return Release.of(f"{self.version}.0")

    def includes(self, release: Release) -> bool:
        """A version of one number, as in `transformers.js@3`, stands for all that begin so."""
        return release == self.release or str(release.major) == self.version

    def __str__(self) -> str:
        return f"{self.package}@{self.version}"
