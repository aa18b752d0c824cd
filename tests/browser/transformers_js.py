"""Real Transformers.js, in Node and in Chromium, and small folders in its layout."""

import json
import string
import subprocess
from pathlib import Path

import models
import numpy as np
import onnx
from helpers import npm_install

from fusions.errors import RunError
from fusions.runtime import packages
from fusions.runtime.web import chromium
from fusions.runtime.web.server import Server

_APPLICATION = Path(__file__).with_name("application.mjs")
_IN_NODE = f"""
    import * as library from "{packages.TRANSFORMERS}";
    import {{ use }} from "{_APPLICATION.as_uri()}";
    console.log(JSON.stringify(await use(library, JSON.parse(process.argv[1]))));
"""
_IN_PAGE = """<!doctype html><script type="module">
    import * as library from "./transformers.js";
    import { use } from "./application.mjs";
    // By default the runtime comes from a CDN.
    const { wasm } = library.env.backends.onnx;
    const local = (path) => new URL(`dist/${path.split("/").at(-1)}`, location).href;
    wasm.wasmPaths = typeof wasm.wasmPaths === "string"
      ? local("")
      : { mjs: local(wasm.wasmPaths.mjs), wasm: local(wasm.wasmPaths.wasm) };
    // A browser that has just started may still be looking for its GPU.
    for (let tries = 0; tries < 10 && !(await navigator.gpu.requestAdapter()); tries++)
      await new Promise((resolve) => setTimeout(resolve, 300));
    const job = await (await fetch("task")).json();
    await fetch("reply", { method: "POST", body: JSON.stringify(await use(library, job)) });
</script>"""
_PATIENCE_SECONDS = 900


class Installation:
    def __init__(self, version, folder):
        npm_install(f"{packages.TRANSFORMERS}@{version}", folder)
        self.version, self.folder = version, folder

    def use(self, export, device, texts=2):
        """Return greedy tokens, or embeddings. The device `cpu` means Node; others, Chromium."""
        model = next(export.glob("**/model.onnx"))
        inputs = onnx.load(model, load_external_data=False).graph.input
        job = {
            "name": export.name,
            "subfolder": "/".join(model.parent.relative_to(export).parts),
            "generates": any(each.name.startswith("past") for each in inputs),
            "device": device,
            "texts": texts,
        }
        reply = json.loads((self._in_node if device == "cpu" else self._in_page)(export, job))
        if "error" in reply:
            raise RunError(reply["error"])
        return np.array(reply["values"], np.int64 if job["generates"] else np.float32)

    def _in_node(self, export, job):
        job = json.dumps(job | {"root": str(export.parent)})
        line = ["node", "--input-type=module", "--eval", _IN_NODE, job]
        printed = subprocess.check_output(line, cwd=self.folder, timeout=_PATIENCE_SECONDS)
        return printed.splitlines()[-1]

    def _in_page(self, export, job):
        runtime = packages.web_package_near(self.folder)
        library = self.folder / "node_modules" / packages.TRANSFORMERS / "dist/transformers.js"
        (page := self.folder / "page.html").write_text(_IN_PAGE)
        with Server() as server:
            server.files = {"": page, library.name: library, _APPLICATION.name: _APPLICATION}
            server.files["task"] = json.dumps(job | {"root": server.prefix}).encode()
            for folder in (runtime / "dist", export):
                files = filter(Path.is_file, folder.rglob("*"))
                server.files |= {each.relative_to(folder.parent).as_posix(): each for each in files}
            with chromium.showing(server.address):
                return server.replies.get(timeout=_PATIENCE_SECONDS)


def small_encoder(folder):
    model = models.encoder()
    _rename(model, {"x2": "last_hidden_state"})
    return _export(model, {"model_type": "bert"}, folder)


def small_decoder(folder, layers=2):
    model = models.decoder(layers)
    names = {
        f"{old}_l{layer}{kind[0]}": f"{new}.{layer}.{kind}"
        for old, new in (("past", "past_key_values"), ("present", "present"))
        for layer in range(layers)
        for kind in ("key", "value")
    }
    _rename(model, names)
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[
            0
        ].dim_param = "batch_size"  # It sizes a cache by this name.
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return _export(model, {"model_type": "llama", "num_hidden_layers": layers, **sizes}, folder)


def _rename(model, names):
    for info in (*model.graph.input, *model.graph.output):
        info.name = names.get(info.name, info.name)
    for node in model.graph.node:
        for arguments in (node.input, node.output):
            arguments[:] = [names.get(each, each) for each in arguments]


def _export(model, config, folder):
    """The tokenizer knows the first letter of each word."""
    vocabulary = {token: index for index, token in enumerate(["_", "?", *string.ascii_lowercase])}
    pieces = {"type": "WordPiece", "vocab": vocabulary, "unk_token": "?"}
    initials = {"type": "Replace", "pattern": {"Regex": r"\B\w"}, "content": ""}
    tokenizer = {
        "model": pieces | {"continuing_subword_prefix": "##"},
        "normalizer": initials,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        **dict.fromkeys(("post_processor", "decoder")),
        "added_tokens": [],
    }
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "onnx/model.onnx")
    files = {
        "config": config,
        "generation_config": {},
        "tokenizer": tokenizer,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizer", "pad_token": "_"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
