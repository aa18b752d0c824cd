"""Folders that we wrote load unchanged in real Transformers.js, and give the original's results.

`FUSIONS_EXPORTS` names more export folders to try, separated by colons.
"""

import os
from pathlib import Path

import models
import numpy as np
import pytest
from helpers import assert_close, command
from transformers_js import Installation, small_decoder, small_encoder

pytestmark = pytest.mark.extended
EXPORTS = [Path(each) for each in os.environ.get("FUSIONS_EXPORTS", "").split(":") if each]


@pytest.fixture(scope="module", params=["3.8", "4.4"])
def installation(request, tmp_path_factory, chromium):
    return Installation(request.param, tmp_path_factory.mktemp("application"))


@pytest.mark.parametrize(
    "export", [small_encoder, small_decoder, *EXPORTS], ids=lambda each: getattr(each, "name", None)
)
def test_a_folder(export, installation, tmp_path):
    original = export(tmp_path / "original") if callable(export) else export
    wanted = installation.use(original, "cpu")
    aimed = "--runtime", f"transformers.js@{installation.version}"
    for name, flags, devices in (
        ("default", ("--ep", "webgpu", "--external-data"), ["webgpu"]),
        ("aimed", ("--ep", "webgpu", "--external-data", *aimed), ["cpu", "webgpu"]),
    ):
        if name == "default" and installation.version < "4":
            flags = "--ep", "js", "--external-data"
            devices = ["cpu", "webgpu"]
        assert command("optimize", original, tmp_path / name, *flags).returncode == 0
        for device in devices:
            got = installation.use(tmp_path / name, device)
            if wanted.dtype == np.int64:
                assert got.tolist() == wanted.tolist(), (name, device)
            else:
                assert_close([{"embeddings": wanted}], [{"embeddings": got}])


def test_generation_with_each_fast_form(installation, tmp_path):
    """One text takes the form for one token. Two are padded."""
    original = small_decoder(tmp_path / "original", models.DEEP)
    aimed = "--ep=webgpu", f"--runtime=transformers.js@{installation.version}", "--last-token"
    for name, flags, counts in (("last", (), (1, 2)), ("unpadded", ["--assume=no-padding"], [1])):
        assert command("optimize", original, tmp_path / name, *aimed, *flags).returncode == 0
        for texts in counts:
            got = installation.use(tmp_path / name, "webgpu", texts)
            assert got.tolist() == installation.use(original, "cpu", texts).tolist(), (name, texts)
