"""The `op_counts_snapshot` fixture."""

import json
import re
from collections.abc import Callable
from typing import Any

import pytest

VERSION = 1


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--update-op-counts", action="store_true", help="rewrite op_counts_snapshot's files"
    )


@pytest.fixture
def op_counts_snapshot(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Compare a result's operator counts with those stored in `op_counts/` beside the test.

    A test that checks several models tells them apart with `name`.
    """
    from fusions import testing

    def check(subject: Any, name: str = "") -> None:
        __tracebackhide__ = True
        test = request.node.nodeid.partition("::")[2]
        stem = re.sub(r"[^\w.-]+", "_", f"{request.path.stem}.{test}.{name}".rstrip("."))
        path = request.path.parent / "op_counts" / f"{stem}.json"
        found = testing.op_counts(subject)
        if request.config.getoption("--update-op-counts"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps({"version": VERSION, "ops": found}, indent=1) + "\n")
        elif not path.exists():
            pytest.fail(f"there is no snapshot {path}; run pytest --update-op-counts")
        stored = json.loads(path.read_bytes())["ops"]
        testing.assert_op_counts(subject, dict.fromkeys(found, 0) | stored)

    return check
