"""Read a kernel table from a captured file or from ONNX Runtime's own documents."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from fusions.analysis.schemas import short_type
from fusions.errors import ModelError
from fusions.providers import history, names
from fusions.providers.kernels import Kernel, KernelTable


def read_table(path: Path, provider: str | None = None) -> KernelTable:
    """Read JSON from `fusions kernels capture`, `OperatorKernels.md` or `webgpu-operators.md`."""
    try:
        text = path.read_text("utf-8-sig")
        if text.lstrip().startswith("{"):
            table = KernelTable.loads(text)
        elif "Operators implemented by" in text:
            table = _operator_kernels(text, provider, path)
        else:
            table = _web_operators(text, path)
        if not table.by_op:
            raise ModelError("it lists no kernels")
        if provider not in (None, table.provider):
            raise ModelError(f"it describes {table.provider}, not {provider}")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ModelError, ValueError) as error:
        raise ModelError(f"cannot use {path} as a kernel table: {error}") from error
    return table


def _rows(text: str) -> Iterator[list[str]]:
    for line in map(str.strip, text.splitlines()):
        if line.startswith("|"):
            yield [cell.strip() for cell in line[1:].removesuffix("|").split("|")]


def _versions(spelling: str) -> tuple[int, int | None]:
    """Read "13+", "13", "6-12" or "[6, 12]"."""
    numbers = [int(number) for number in re.findall(r"\d+", spelling)]
    if not 1 <= len(numbers) <= 2:
        raise ModelError(f"{spelling!r} is not a range of versions")
    return numbers[0], None if spelling.endswith("+") else numbers[-1]


def _domain(spelling: str) -> str:
    return "" if spelling == "ai.onnx" else spelling


def _operator_kernels(text: str, provider: str | None, path: Path) -> KernelTable:
    parts = re.split(r"Operators implemented by (\w+)", text)
    sections = dict(zip(parts[1::2], parts[2::2]))
    if provider is None or provider not in sections:
        raise ModelError(f"name one of its providers with --ep: {', '.join(sections)}")
    kernels, domain, op = [], "", ""
    for cells in _rows(sections[provider]):
        if found := re.search(r"Operator Domain:\*\*\s*\*([\w.]+)\*", cells[0]):
            domain = _domain(found[1])
        elif len(cells) == 4 and re.search(r"\d", cells[2]):
            op = cells[0] or op
            types = {
                name: frozenset(short_type(each.strip()) for each in listed.split(", "))
                for name, listed in re.findall(r"\*\*(\w+)\*\* = ([^<]+)", cells[3])
            }
            kernels.append(Kernel(domain, op, *_versions(cells[2]), types))
    return KernelTable(provider, {"file": path.name}, kernels)


def _web_operators(text: str, path: Path) -> KernelTable:
    """Read onnxruntime-web's list. It gives no types, so they come from the newest capture."""
    captured = history.shipped(names.JS)
    assert captured is not None
    kernels = []
    for op, *rest in _rows(text):
        for domain, listed in re.findall(r"([\w.]+)\(([\d,+-]+)\)", rest[0] if rest else ""):
            twins = captured.kernels(captured.releases[-1], _domain(domain), op)
            for first, last in map(_versions, listed.split(",")):
                types: dict[str, frozenset[str]] = {}
                for twin in [each for each in twins if each.covers(first)] or twins[-1:]:
                    types |= {n: t | types.get(n, frozenset()) for n, t in twin.types.items()}
                kernels.append(Kernel(_domain(domain), op, first, last, types))
    package = path.parent.parent / "package.json"
    if kernels and package.is_file():
        source = {"onnxruntime-web": str(json.loads(package.read_bytes()).get("version"))}
    else:
        source = {"file": path.name}
    return KernelTable(names.JS, source, kernels)
