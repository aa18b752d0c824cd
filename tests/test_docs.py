"""Every `sh` and `python` block in the manual runs, and so does every example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command

import fusions
from fusions.report.reference import comments

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GOLDEN = ROOT / "tests" / "golden"
REGENERATE = "fusions passes --markdown --examples tests/golden > docs/passes.md"
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def execute(folder, *line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        line, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, request):
    """The blocks of a page share a folder. Python blocks are run as a test file."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = BLOCK.findall(page.read_text())
    shell = "".join(text for language, text in blocks if language == "sh")
    python = "".join(text for language, text in blocks if language == "python")
    if re.search(r"(verify|bench|capture|probe) .*webgpu", shell):
        request.getfixturevalue("webgpu")
    # `.ci/run` runs the commands that install.
    execute(tmp_path, "sh", "-ec", re.sub(r"^.*pip install.*$", "", shell, flags=re.MULTILINE))
    if python:
        (tmp_path / "test_page.py").write_text(f"{python}\ndef test_it_ran(): assert fusions\n")
        execute(tmp_path, sys.executable, "-m", "pytest", "--update-op-counts", "test_page.py")


@pytest.mark.extended
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples(example, tmp_path):
    if "import torch" in example.read_text():
        pytest.importorskip("torch")
    execute(tmp_path, sys.executable, example)


def test_the_pass_reference_is_current():
    generated = command("passes", "--markdown", "--examples", GOLDEN).stdout
    assert generated == (ROOT / "docs" / "passes.md").read_text(), f"run `{REGENERATE}`"


def test_the_list_of_faults_is_current():
    line = "kernels", "faults", "--examples", "tests/faults"
    page = (ROOT / "docs" / "faults.md").read_text()
    assert command(*line).stdout == page, f"run `fusions {' '.join(line)} > docs/faults.md`"


def test_each_pass_has_one_example():
    cases = sorted(GOLDEN.glob("*.onnxtxt"))
    shown = [name for case in cases for name in comments(case.read_text(), "shows")]
    assert sorted(shown) == sorted({each.name for each in fusions.Pipeline().passes})


def test_the_pass_reference_needs_no_examples(tmp_path):
    done = command("passes", "--markdown", cwd=tmp_path)
    assert done.stdout.count("## GeluFusion\n") == 1 and "```" not in done.stdout
    done = command("passes", "--markdown", "--examples", tmp_path)
    assert done.returncode == 2 and "# shows:" in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []
