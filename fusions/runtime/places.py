"""Where to run a model, given what the user asked for."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Sequence
from importlib import util
from pathlib import Path
from typing import NamedTuple

from fusions.installed import onnxruntime
from fusions.providers import releases
from fusions.providers.names import CPU, JS
from fusions.providers.releases import Release, Runtime
from fusions.providers.target import Target, profiles_in
from fusions.runtime import packages
from fusions.runtime.local import Local
from fusions.runtime.runner import Runner, Setup
from fusions.runtime.web.browser import Browser

Invite = Callable[[str], None]
"""Shows the user an address to open in a browser of their choice."""


class Place(NamedTuple):
    runner: Runner
    setup: Setup


@dataclasses.dataclass(frozen=True)
class Wishes:
    target: Target
    browser: bool | Invite = False
    near: tuple[Path, ...] = ()
    """Folders, besides the current one, above which to look for `node_modules`."""
    patience: float | None = None
    """The seconds after which a browser gives a job up."""

    def places(self) -> Generator[Place]:
        """Yield one for each runtime. Each is closed when the next is asked for."""
        target = self.target
        in_browser = bool(self.browser) or target.provider == JS
        named: Sequence[Runtime | None] = target.runtimes
        for runtime in named or [None]:
            is_web = in_browser if runtime is None else runtime.package != releases.PYTHON
            with contextlib.ExitStack() as stack:
                runner, provider = self._web(runtime) if is_web else self._python(runtime)
                setup = Setup(
                    provider,
                    enable_int64=target.enable_int64,
                    graph_capture=target.graph_capture,
                    cpu_fallback=target.cpu_fallback or provider == CPU,
                )
                yield Place(stack.enter_context(runner), setup)

    def _python(self, runtime: Runtime | None) -> tuple[Runner, str]:
        installed = has_runtime() and Release.of(onnxruntime().__version__)
        if runtime is None or (installed and runtime.includes(installed)):
            return local(), self.target.provider or CPU
        return local(packages.python_package(runtime.version)), self.target.provider or CPU

    def _web(self, runtime: Runtime | None) -> tuple[Runner, str]:
        if runtime is None:
            package = packages.web_package_near(Path.cwd(), *self.near)
        elif runtime.package == releases.TRANSFORMERS:
            package = packages.web_package(packages.web_version_of_transformers(runtime.version))
        else:
            package = packages.web_package(runtime.version)
        found = Runtime(releases.WEB, packages.version_of(package))
        *_, newest = profiles_in(found, self.target.provider or CPU)
        invite = None if isinstance(self.browser, bool) else self.browser
        return Browser(package, invite, self.patience), newest.provider


def has_runtime() -> bool:
    return util.find_spec("onnxruntime") is not None


def local(package: Path | None = None) -> Runner:
    """Raise `RunError`, which says what to install, if there is no runtime."""
    if package is None:
        onnxruntime()
    return Local(package)
