"""What goes in comes out, however it is stored."""

import io
import os
import subprocess
import sys

import models
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import assert_same, parse, saved
from onnx import TensorProto, helper, numpy_helper

import fusions
from fusions import files
from fusions.errors import ModelError
from fusions.files import framing, gaps, writer

NEGATE = "g (float[N] x) => (float[N] y) { y = Neg(x) }"


def unusual():
    """A model that holds everything which a careless tool drops."""
    model = parse(
        """<ir_version: 10, opset_import: ["" : 17, "ai.onnx.ml" : 3, "my" : 1],
        producer_name: "me",
           doc_string: "Ünïcode", metadata_props: ["licence" : "ours"]>
        g (float[N,512] x, bool c, float[512] Wd, seq(float[N]) many, optional(float[N]) maybe)
          => (float[N,512] y, seq(map(int64, float)) scores, float[N,512] other) {
          ["名前"] a = my.Custom <flavour = "sour"> (x, Wd, sparse)
          scores = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (a)
          other = my.Kept(a)
          y = If <then_branch = t () => (float[N,512] u) { u = Add(a, inner) },
                  else_branch = e () => (float[N,512] v) { v = Sub(a, Wd) }> (c) }
        <domain: "my", opset_import: ["" : 16]>
        Kept (v) => (u) { u = Tanh(v) }"""
    )
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("Wd", 1, [512]))
    graph.initializer[0].doc_string = "a default"
    graph.initializer[0].metadata_props.add(key="origin", value="seeded")
    inner = helper.make_tensor("inner", 1, [512], np.arange(512.0))
    graph.node[3].attribute[0].g.initializer.append(inner)
    graph.node[0].metadata_props.add(key="scope", value="layer 0")
    graph.node[0].attribute.append(helper.make_attribute("bytes", [b"\xff\xfe"]))
    values = numpy_helper.from_array(np.float32([1, 2]), "sparse")
    graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([0, 7])), [512])
    )
    return model


def essence(model):
    """Clear what may differ: how a tensor is encoded, and declarations of initializers."""
    for graph in (
        model.graph,
        *(a.g for n in model.graph.node for a in n.attribute if a.HasField("g")),
    ):
        names = {tensor.name for tensor in graph.initializer}
        kept = [info for info in graph.value_info if info.name not in names]
        graph.ClearField("value_info")
        graph.value_info.extend(kept)
        for tensor in graph.initializer:
            tensor.raw_data = numpy_helper.to_array(tensor).tobytes()
            for field in ("float_data", "data_location", "external_data"):
                tensor.ClearField(field)
    return str(gaps.to_proto(gaps.from_proto(model)))


@pytest.mark.parametrize("external", [False, True])
def test_everything_passes_through(external, tmp_path):
    source = saved(unusual(), tmp_path / "modèle.onnx")
    fusions.optimize(source).save(tmp_path / "résultat.onnx", external_data=external)
    result = onnx.load(tmp_path / "résultat.onnx")
    assert result.graph.sparse_initializer == unusual().graph.sparse_initializer
    assert result.graph.node[0].attribute == unusual().graph.node[0].attribute
    assert result.graph.output == unusual().graph.output
    assert essence(result) == essence(unusual())


def test_a_trainable_model_is_left_alone(tmp_path):
    model = parse("g (float[N] x) => (float[N] y) <float k = {1}> { y = Mul(x, k) }")
    model.training_info.add().update_binding.add(key="k", value="next")
    result = fusions.optimize(model, "webgpu")
    assert result.model.training_info == model.training_info
    assert result.report.after.ops == {"Mul": 1}
    assert "nothing was rewritten" in result.report.notes[0]


def test_a_newer_opset_is_left_alone():
    model = parse(
        "g (float[N] x) => (float[N] y) { a = Identity(x)  s = Sigmoid(a)  y = Mul(a, s) }",
        opset=99,
    )
    result = fusions.optimize(model, "webgpu")
    assert result.report.after.ops == result.report.before.ops
    assert "newer" in result.report.notes[0]


def test_unsorted_nodes_and_text_files(tmp_path, child):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N] x) => (float[N] y) { y = Mul(x, s)  s = Sigmoid(x) }"""
    (tmp_path / "m.onnxtxt").write_text(text.replace("{", "{\r\n"), encoding="utf-8-sig")
    fusions.optimize(tmp_path / "m.onnxtxt", "cpu").save(tmp_path / "out.onnxtxt")
    result = onnx.parser.parse_model((tmp_path / "out.onnxtxt").read_text())
    assert [node.op_type for node in result.graph.node] == ["QuickGelu"]
    assert_same(child, parse(text), result)


def externally(model, path, suffix="_data"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=path.name + suffix)
    return path


def test_the_storage_style_is_kept_and_output_is_deterministic(tmp_path, child):
    inline, external = (
        saved(models.decoder(), tmp_path / "a.onnx"),
        externally(models.decoder(), tmp_path / "b.onnx"),
    )
    for folder in ("one", "two"):
        for source in (inline, external):
            command = [
                sys.executable,
                "-m",
                "fusions",
                "optimize",
                source,
                tmp_path / folder / source.name,
            ]
            subprocess.run(
                [*command, "--ep", "webgpu"],
                check=True,
                env=os.environ | {"PYTHONHASHSEED": str(len(folder) + ord(folder[0]))},
            )
    one, two = (
        {p.name: p.read_bytes() for p in (tmp_path / folder).iterdir()} for folder in ("one", "two")
    )
    assert sorted(one) == ["a.onnx", "b.onnx", "b.onnx_data"]
    assert one == two
    assert_same(child, models.decoder(), onnx.load(tmp_path / "one" / "b.onnx"))


@pytest.mark.parametrize("store", [saved, externally])
def test_the_output_may_be_the_input(store, tmp_path, child):
    path = store(models.decoder(), tmp_path / "m.onnx")
    before = sorted(tmp_path.iterdir())
    result = fusions.optimize(path, "webgpu")
    result.save(path)
    assert sorted(tmp_path.iterdir()) == before
    result.save(tmp_path / "again.onnx")
    for written in (path, tmp_path / "again.onnx"):
        assert_same(child, models.decoder(), onnx.load(written))


def test_a_model_cache_with_linked_files(tmp_path, child):
    source = externally(models.encoder(), tmp_path / "blobs" / "model.onnx")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "aa"), ("model.onnx_data", "bb")):
        (snapshot / name).symlink_to(source.with_name(name).rename(source.with_name(blob)))
    blobs = {path: path.read_bytes() for path in source.parent.iterdir()}
    fusions.optimize(snapshot / "model.onnx", "cpu", verify=True).save(snapshot / "model.onnx")
    assert_same(child, models.encoder(), onnx.load(snapshot / "model.onnx"))
    assert blobs == {path: path.read_bytes() for path in source.parent.iterdir()}


def test_a_file_that_changes_after_reading_is_not_trusted(tmp_path):
    path = saved(models.encoder(), tmp_path / "m.onnx")
    result = fusions.optimize(path)
    saved(models.decoder(), path)
    with pytest.raises(ModelError, match="changed after"):
        result.save(tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == [path]


def test_the_protobuf_limit_forces_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", 50_000)
    fusions.optimize(models.encoder()).save(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx_data"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its peak memory from /proc")
@pytest.mark.extended
def test_a_5_gb_model_takes_under_400_mb(tmp_path):
    """The weights are a sparse file, and include projections that are packed and transposed."""
    names = [f"w{layer}{part}" for layer in range(64) for part in "qkv"]
    body = "".join(
        f"""q{i} = MatMul(x{i}, w{i}q)  k{i} = MatMul(x{i}, w{i}k)  v{i} = MatMul(x{i}, w{i}v)
            x{i + 1} = Sum(q{i}, k{i}, v{i})\n"""
        for i in range(64)
    )
    model = parse(
        f"g (float[N,2048] x0) => (float[N,?] y) {{ {body} y = Gemm <transB = 1> (x64, head) }}"
    )
    offset = 0
    with (tmp_path / "m.onnx.data").open("wb") as data:
        for name, rows in (*((name, 2048) for name in names), ("head", 32_000), ("unused", 0)):
            tensor = model.graph.initializer.add(
                name=name, data_type=1, dims=[rows, 2048], data_location=1
            )
            for key, value in (("location", "m.onnx.data"), ("offset", offset)):
                tensor.external_data.add(key=key, value=str(value))
            data.seek(offset)
            data.write(np.float32(offset + 1).tobytes())
            offset += rows * 2048 * 4
        tensor.dims[0] = 200_000
        model.graph.output.add(name="unused")
        data.truncate(offset + 200_000 * 2048 * 4)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    script = (
        "import fusions, sys; r = fusions.optimize(sys.argv[1], 'webgpu'); r.save(sys.argv[2]);"
        "print(r.report.after.ops['Split'],"
        " open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    result = tmp_path / "out" / "m.onnx"
    splits, peak = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "m.onnx", result]
    ).split()
    written = result.with_name("m.onnx.data")
    size = written.stat().st_size
    written.unlink()
    assert (int(splits), size > 5e9, int(peak) < 400_000) == (64, True, True), peak


def random_model(rng):
    def tensor(name):
        count = int(rng.choice([0, 1, 200, 256, 257, 3000]))
        dtype = rng.choice([np.float32, np.float64, np.int64, np.uint8, np.float16])
        content = (rng.random(count) * 100).astype(dtype)
        made = helper.make_tensor(
            name,
            helper.np_dtype_to_tensor_dtype(content.dtype),
            [count],
            content,
            raw=bool(rng.integers(2)),
        )
        made.doc_string = "d" * int(rng.choice([0, 5, 2000]))
        return made

    def graph(prefix, depth):
        nodes = [helper.make_node("Constant", [], [f"{prefix}c"], value=tensor(""))]
        if depth:
            branches = {
                f"{side}_branch": graph(prefix + side, depth - 1) for side in ("then", "else")
            }
            nodes.append(helper.make_node("If", ["flag"], [f"{prefix}i"], **branches))
        tensors = [tensor(f"{prefix}{index}") for index in range(rng.integers(4))]
        return helper.make_graph(
            nodes, prefix, [], [onnx.ValueInfoProto(name=f"{prefix}c")], tensors
        )

    main = graph("g", rng.integers(3))
    main.input.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, []))
    return helper.make_model(main, ir_version=10)


def contents(model):
    return [
        (t.name, t.dtype, t.doc_string or "", t.numpy().tolist())
        for t, _ in files.slots.tensor_slots(model)
    ]


def test_the_scanner_agrees_with_the_protobuf_library(tmp_path):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        # Protobuf merges messages that follow one another, so this is one valid model too.
        encoded = (
            random_model(rng).SerializeToString()
            + onnx.ModelProto(doc_string="end").SerializeToString()
        )
        (tmp_path / "m.onnx").write_bytes(encoded)
        assert b"".join(framing.edit_tensors(io.BytesIO(encoded), lambda *_: None)) == encoded
        wanted, loaded = (
            contents(ir.from_proto(onnx.load_from_string(encoded))),
            files.load(tmp_path / "m.onnx"),
        )
        files.save(loaded, tmp_path / "out.onnx")
        assert contents(loaded) == contents(ir.load(tmp_path / "out.onnx")) == wanted, seed


@pytest.mark.extended
def test_a_damaged_file_gives_a_result_or_one_of_our_errors(tmp_path):
    originals = [each.SerializeToString() for each in (models.decoder(1), unusual(), parse(NEGATE))]
    refused = 0
    for seed in range(900):
        rng = np.random.default_rng(seed)
        encoded = bytearray(originals[seed % 3])
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(min(len(encoded), 7000) or 1) * rng.choice([1, 1, 1, -1])
            encoded[at : at + rng.choice([0, 1, 1, 1, 1, 9])] = rng.bytes(
                rng.choice([0, 1, 1, 1, 1])
            )
        (tmp_path / "m.onnx").write_bytes(encoded)
        try:
            fusions.optimize(tmp_path / "m.onnx", "webgpu").save(tmp_path / "out.onnx")
        except ModelError:
            refused += 1
    assert 100 < refused < 900
