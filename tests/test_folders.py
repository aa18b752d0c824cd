"""No write harms another model, whatever lies in the folder."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import command, parse
from mutations import pick
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import fusions
from fusions.cli import app
from fusions.errors import ModelError, WriteError
from fusions.files.staging import Staging
from fusions.providers.target import Target

NAMES = ["model.onnx", "old.onnx", "onnx/model.onnx", "onnx/onnx/model.onnx", "v1/old.onnx"]
X = np.linspace(-1, 1, 32, dtype=np.float32)[None]


def write(path, seed, location=None):
    """The factor is folded into the weights, so a result's data differs from its original's."""
    model = parse(f"""g (float[1,32] x, float[32,32] W{seed}) => (float[1,32] y) <float k = {{3}}>
        {{ p = MatMul(x, W{seed})  y = Mul(p, k) }}""")
    path.parent.mkdir(parents=True, exist_ok=True)
    if location:
        (path.parent / location).parent.mkdir(exist_ok=True)
        (path.parent / location).touch()
        with (path.parent / location).open("ab") as data:
            tensor = next(each for each in model.graph.initializer if each.name[0] == "W")
            onnx.external_data_helper.set_external_data(tensor, location, data.tell(), 4096)
            data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def computed(path):
    """Return what a model gives, read as any loader would. None if it does not load."""
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
        for tensor in (each for each in model.graph.initializer if each.external_data):
            place = onnx.external_data_helper.ExternalDataInfo(tensor)
            tensor.raw_data = (path.parent / place.location).read_bytes()[place.offset :][:4096]
            tensor.ClearField("data_location")
        return ReferenceEvaluator(model).run(None, {"x": X})[0].round(3).tolist()
    except Exception:
        return None


def is_same(a, b):
    return a is not None and b is not None and np.allclose(a, b, atol=2e-3)


def snapshot(root):
    return {p: p.readlink() if p.is_symlink() else p.is_dir() or p.read_bytes() for p in walk(root)}


def walk(root):
    return sorted(root.rglob("*"))


def generate(root, rng):
    """Models with inline, own, shared, renamed and nested data; backups, leftovers and links."""
    for seed, name in enumerate(NAMES):
        if seed == 0 or rng.random() < 0.5:
            own = name.rpartition("/")[2]
            shared = ["model.onnx.data", "model.onnx_data", "onnx/model.onnx_data", "w.bin"]
            write(root / name, seed, pick(rng, [None, f"{own}.data", f"{own}_data", *shared]))
    for _ in range(rng.integers(4)):
        model = pick(rng, [path for path in walk(root) if path.suffix == ".onnx"])
        new = model.with_name(pick(rng, ["backup.onnx", "model.onnx.bak", "out.onnx"]))
        leftover = model.with_name(model.name + pick(rng, [".data", "_data"]))
        kind = pick(rng, ["copy", "link", "hard link", "leftover", "linked folder", "linked copy"])
        if kind == "leftover" and not os.path.lexists(leftover):
            leftover.write_bytes(rng.bytes(4096))
        elif kind == "linked folder" and (root / "v1").is_dir() and not (root / "v2").exists():
            (root / "v2").symlink_to("v1")
        elif kind == "linked copy" and not (root / "snap").exists():
            (root / "snap").mkdir()
            for path in root.glob("model.onnx*"):
                (root / "snap" / path.name).symlink_to(path)
        elif kind in ("copy", "link", "hard link") and not os.path.lexists(new):
            {"copy": shutil.copy, "link": os.symlink, "hard link": os.link}[kind](model, new)


def test_every_model_computes_what_it_did(tmp_path):
    refused = 0
    for seed in range(250):
        rng, root = np.random.default_rng(seed), tmp_path / str(seed) / "d"
        generate(root, rng)
        before, files = {p: computed(p) for p in walk(root)}, snapshot(root.parent)
        models = [path for path in before if path.suffix == ".onnx"]
        if rng.random() < 0.5:
            source = pick(rng, models)
            destination = pick(rng, [source, source, root / "out.onnx", *before])
            pairs = {destination: source}
        else:
            source = pick(rng, [root, pick(rng, models).parent])
            destination = pick(rng, [source, root, root / "onnx", root / "new", root.parent / "e"])
            inside = destination != source and destination.is_relative_to(source)
            pairs = {
                destination / path.relative_to(source): path
                for path in models
                if path.is_relative_to(source) and not (inside and path.is_relative_to(destination))
            }
        flags = ["--external-data"] if rng.random() < 0.5 else []
        done = CliRunner().invoke(app, ["optimize", str(source), str(destination), *flags])
        where = f"seed {seed}: optimize {source} {destination} {flags}"
        if done.exception is not None:
            assert isinstance(done.exception, WriteError | ModelError), where
            assert snapshot(root.parent) == files, where
            refused += 1
            continue
        assert not [path for path in walk(root.parent) if ".fusions-" in path.name], where
        for result, original in pairs.items():
            assert is_same(computed(result), before[original]), where
            assert result == original or result not in pairs.values(), where
        copied = set() if source.is_file() else set(walk(source))
        copied = {destination / path.relative_to(source) for path in copied} - copied
        for path, values in before.items():
            if values is not None and path not in pairs and path not in copied:
                assert is_same(computed(path), values), f"{where} changed {path}"
    assert 10 < refused < 125


def test_a_leftover_data_file_does_not_replace_the_new_weights(tmp_path):
    wanted = computed(write(tmp_path / "a" / "model.onnx", 0))
    for name in ("model.onnx.data", "model.onnx_data"):
        (tmp_path / "a" / name).write_bytes(bytes(4096))
    assert command("optimize", tmp_path / "a", tmp_path / "b", "--external-data").returncode == 0
    assert is_same(computed(tmp_path / "b" / "model.onnx"), wanted)


def test_a_backup_keeps_its_weights_and_the_summary_names_the_new_file(tmp_path):
    model = write(tmp_path / "model.onnx", 0, "model.onnx.data")
    wanted, backup = computed(model), shutil.copy(model, tmp_path / "backup.onnx")
    assert "model.onnx.1.data" in command("optimize", model, model).stdout
    assert is_same(computed(backup), wanted) and is_same(computed(model), wanted)


def test_a_linked_subfolder_is_optimized_too(tmp_path):
    wanted = computed(write(tmp_path / "elsewhere" / "m.onnx", 1, "m.onnx_data"))
    write(tmp_path / "a" / "model.onnx", 0)
    (tmp_path / "a" / "onnx").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    assert command("optimize", tmp_path / "a", tmp_path / "b").returncode == 0
    assert is_same(computed(tmp_path / "b" / "onnx" / "m.onnx"), wanted)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("d/onnx d", "is an input of this run"),
        ("d/onnx/m.onnx x.ort", "ORT format"),
        ("d/onnx/m.onnx x.onnx --kernels t.json --report t.json", "is an input of this run"),
        ("d/onnx/m.onnx d/onnx/onnx/w.bin", "holds the weights of"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(arguments, cause, tmp_path):
    write(tmp_path / "d" / "onnx" / "m.onnx", 0)
    write(tmp_path / "d" / "onnx" / "onnx" / "m.onnx", 1, "w.bin")
    (tmp_path / "t.json").write_text(Target.create("cpu").main.whole_table().dumps())
    before = snapshot(tmp_path)
    done = command("optimize", *arguments.split(), cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr
    assert snapshot(tmp_path) == before


def test_scratch_files_go_once_their_run_has_ended(tmp_path):
    model = write(tmp_path / "model.onnx", 0)
    killed = (
        "import os, sys, pathlib; from fusions.files.staging import Staging; s = Staging();"
        "s.write(pathlib.Path(sys.argv[1]), [b'half']); os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", killed, model], check=False)
    assert len(walk(tmp_path)) == 3
    with Staging() as live:
        scratch = live.write(model, [b"half"])
        fusions.optimize(model).save(model)
        assert len(walk(tmp_path)) == 3 and scratch.exists()
    assert walk(tmp_path) == [model]
