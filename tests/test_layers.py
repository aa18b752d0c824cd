"""Imports point one way, and what a provider can do is known only to `providers/`."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import fusions
from fusions.providers import names

PACKAGE = Path(fusions.__file__).parent
LAYERS = ["cli", "pipeline", "passes", "rewrite", "providers", "analysis"]
"""Each may use those after it."""

CONSTANTS = [name for name, given in vars(names).items() if str(given).endswith("Provider")]
# "The CPU" is also the plain word for the host, so it counts only as a constant.
WORDS = re.compile(r"\b(webgpu|jsep|js|wasm|cuda|dml|directml|acl)\b|\w+ExecutionProvider", re.I)


def sources(*parts):
    return sorted(path for part in parts for path in (PACKAGE / part).rglob("*.py"))


def imports(path):
    """Yield the dotted name of each thing of ours that a file imports, wherever it does."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found = (prefix + each.name for each in node.names)
            yield from (
                name.removeprefix("fusions.") for name in found if name.startswith("fusions.")
            )


def uses():
    """Return, for each package or module directly in `fusions`, the others that it imports."""
    found = {}
    for path in sources("."):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found.setdefault(part, set()).update(
            {name.split(".")[0] for name in imports(path)} - {part}
        )
    return found


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_reaches_one_above_it(layer):
    direct, reached = uses(), [layer]
    for part in reached:
        reached += direct.get(part, set()).difference(reached)
    assert not set(reached) & set(LAYERS[: LAYERS.index(layer)])


def test_no_packages_import_each_other():
    graphlib.TopologicalSorter(uses()).prepare()


def test_rules_analyses_and_reports_name_no_provider():
    assert "WEBGPU" in CONSTANTS
    forbidden = ("providers.profiles", *(f"providers.names.{name}" for name in CONSTANTS))
    attribute = re.compile(rf"\bnames\.({'|'.join(CONSTANTS)})\b")
    found = []
    for path in sources("passes", "analysis", "report"):
        text = path.read_text()
        if path.name == "evaluate.py":  # It folds constants on this machine, whatever the target.
            text = text.replace(names.CPU, "")
        named = [name for name in imports(path) if name.startswith(forbidden)]
        named += [each[0] for pattern in (WORDS, attribute) for each in pattern.finditer(text)]
        found += [f"{path.relative_to(PACKAGE)}: {name}" for name in named]
    assert found == []
