"""Releases of ONNX Runtime, fetched into a cache so that no installation is touched."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from fusions.errors import RunError
from fusions.providers.releases import PYTHON, WEB

TRANSFORMERS = "@huggingface/transformers"


def cache() -> Path:
    return Path(os.environ.get("FUSIONS_CACHE") or platformdirs.user_cache_dir("fusions"))


def python_package(version: str, name: str = PYTHON) -> Path:
    """Return a folder to put first on `sys.path`. A version such as 1.21 means its last patch."""
    wanted = f"{name}=={version}{'.*' if version.count('.') < 2 else ''}"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", wanted]
    python = sysconfig.get_python_version()
    what = f"{name} {version} for Python {python}"
    return _cached(what.replace(" ", "-"), lambda to: _call(what, *install, "--target", to))


def web_package(version: str) -> Path:
    def fetch(folder: Path) -> None:
        _npm("pack", f"{WEB}@{version}", "--pack-destination", folder)
        (archive,) = folder.glob("*.tgz")
        shutil.unpack_archive(archive, folder, filter="data")
        archive.unlink()

    return _cached(f"{WEB}-{version}", fetch) / "package"


def web_version_of_transformers(version: str) -> str:
    """Ask the registry which onnxruntime-web a release of Transformers.js brings."""
    found = json.loads(_npm("view", f"{TRANSFORMERS}@{version}", f"dependencies.{WEB}", "--json"))
    return str(found[-1] if isinstance(found, list) else found)


def web_package_near(*folders: Path) -> Path:
    """Find onnxruntime-web as Node would, from each folder in turn."""
    for folder in (
        above for each in folders for above in (each.resolve(), *each.resolve().parents)
    ):
        modules = folder / "node_modules"
        for package in (modules / TRANSFORMERS / "node_modules" / WEB, modules / WEB):
            if (package / "dist").is_dir():
                return package
    raise RunError(f"no node_modules here holds {WEB}; name a release with --runtime {WEB}@VERSION")


def version_of(package: Path) -> str:
    return str(json.loads((package / "package.json").read_bytes())["version"])


def _cached(name: str, fetch: Callable[[Path], object]) -> Path:
    folder = cache() / "runtimes" / name
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (fresh := Path(scratch, name)).mkdir()
            fetch(fresh)
            if not folder.is_dir():  # Another process may have fetched it meanwhile.
                fresh.rename(folder)
    return folder


def _npm(*arguments: str | Path) -> str:
    if (npm := shutil.which("npm")) is None:
        raise RunError(f"npm is needed to fetch {WEB}; install Node.js")
    return _call("that release of the runtime", npm, *arguments)


def _call(what: str, *command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = " ".join(done.stderr.split())[-300:]
        raise RunError(f"cannot fetch {what}: {cause}")
    return done.stdout
