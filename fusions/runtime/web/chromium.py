"""Find the installed Chrome or Chromium, and start it without a window."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from fusions.errors import RunError

_PROGRAMS = (
    *("google-chrome", "google-chrome-stable", "chromium", "chromium-browser", "chrome"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    "chromium-headless-shell",
)
_FLAGS = (
    *("--headless", "--enable-gpu", "--enable-unsafe-webgpu", "--ignore-gpu-blocklist"),
    *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--disable-dev-shm-usage", "--remote-debugging-port=0"),
    "--disable-dawn-features=allow_unsafe_apis",  # As in the browsers that people use.
)
_LINUX_FLAGS = (
    *("--use-angle=vulkan", "--enable-features=Vulkan", "--disable-vulkan-surface"),
    "--enable-dawn-features=vulkan_enable_f16_on_nvidia",
)


def command() -> list[str]:
    """`FUSIONS_BROWSER` names another program, with any further flags."""
    program, *extra = shlex.split(os.environ.get("FUSIONS_BROWSER", "")) or [""]
    found = next(filter(None, map(shutil.which, [program] if program else _PROGRAMS)), None)
    if found is None:
        raise RunError(
            "no Chrome or Chromium was found; name one in FUSIONS_BROWSER, or use --serve to get "
            "an address for any browser"
        )
    flags = [*_FLAGS, *(_LINUX_FLAGS if sys.platform == "linux" else ())]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # It does not start as root otherwise.
    return [found, *flags, *extra]


@contextlib.contextmanager
def showing(address: str) -> Iterator["subprocess.Popen[bytes]"]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        line = [*command(), f"--user-data-dir={profile}", address]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(line, stdin=quiet, stdout=quiet, stderr=quiet) as process:
            try:
                yield process
            finally:
                process.terminate()
