"""Optimized models, and the HTML report, in headless Chromium."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import models
import numpy as np
import pytest
from conftest import unavailable
from hazard_cases import CASES
from helpers import assert_close, command, feeds_for, parse, run, saved
from playwright.sync_api import sync_playwright

import fusions
from fusions.providers.hazards import HAZARDS
from fusions.providers.names import JS

HERE = Path(__file__).parent
BACKENDS = {
    "native": ("ort.webgpu.min.mjs", "webgpu"),
    "jsep": ("ort.min.mjs", "webgpu"),
    "wasm": ("ort.wasm.min.mjs", "wasm"),
}
GOLDEN = [  # SwiftShader has no fp16.
    path
    for path in sorted(HERE.parent.glob("golden/*.onnxtxt"))
    if "--ep webgpu\n" in path.read_text() and "float16" not in path.read_text()
]
FLAGS = [
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-quic"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        unavailable("no chromium is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def in_browser(browser):
    if not (HERE / "node_modules").is_dir():
        unavailable("onnxruntime-web is missing; run `npm install` in tests/browser")
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=HERE)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()

    pages = {}

    def execute(model, backend, feeds):
        """Return each feed's outputs, or the error as a string."""
        sent = [
            {
                k: {"type": v.dtype.name, "data": v.ravel().tolist(), "dims": v.shape}
                for k, v in feed.items()
            }
            for feed in feeds
        ]
        bundle, provider = BACKENDS[backend]
        job = {"bundle": bundle, "provider": provider, "feeds": sent}
        if backend not in pages:
            pages[backend] = browser.new_page()
            pages[backend].goto(f"http://127.0.0.1:{server.server_port}/")
        job["model"] = model.SerializeToString().hex()
        outcomes = json.loads(pages[backend].evaluate("runModel", json.dumps(job)))
        if any(isinstance(each, str) for each in outcomes):
            pages.pop(backend).close()  # An error leaves the runtime unusable.
        return [
            each
            if isinstance(each, str)
            else {
                o.name: np.array(each[o.name]["data"], each[o.name]["type"]).reshape(
                    each[o.name]["dims"]
                )
                for o in model.graph.output
            }
            for each in outcomes
        ]

    yield execute
    server.shutdown()


def unmasked():
    model = models.encoder()
    for node in model.graph.node:
        if node.output[0].endswith("masked"):
            node.op_type = "Identity"
            del node.input[1]
    return model


@pytest.mark.parametrize("build", [models.encoder, models.decoder, unmasked])
@pytest.mark.parametrize(
    ("ep", "backend"),
    [("webgpu", "native"), ("webgpu", "jsep"), ("webgpu", "wasm"), ("js", "jsep")],
)
def test_results_are_right_or_fail_as_announced(build, ep, backend, in_browser, child):
    model = build()
    result, feeds = fusions.optimize(model, ep), feeds_for(model)
    assert result.report.after.ops["MultiHeadAttention"] == 2
    announced = backend == "jsep" and any("JSEP" in note for note in result.report.notes)
    for want, got in zip(run(child, model, feeds), in_browser(result.model, backend, feeds)):
        if isinstance(got, str):
            assert announced and ep == "webgpu", got
        else:
            assert_close([want], [got], 1e-3)


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case.stem)
def test_no_golden_result_is_silently_wrong_on_jsep(case, in_browser, child):
    model = parse(case.read_text())
    feeds = feeds_for(model)
    wanted = run(child, model, feeds)
    for ep in ("webgpu", "js"):
        result = fusions.optimize(model, ep)
        announced = any("JSEP" in note for note in result.report.notes)
        for want, got in zip(wanted, in_browser(result.model, "jsep", feeds)):
            if isinstance(got, str):
                assert announced or isinstance(in_browser(model, "jsep", feeds)[0], str), got
            else:
                assert_close([want], [got], 1e-3)


@pytest.mark.parametrize(
    "hazard", [h for h in HAZARDS if set(h.providers) == {JS}], ids=lambda h: h.name
)
def test_jsep_still_has_the_hazard(hazard, in_browser, child):
    model = parse(CASES[hazard.name].text)
    feeds = feeds_for(model)[:1]
    (got,) = in_browser(model, "jsep", feeds)
    assert isinstance(got, str) != hazard.silent
    if hazard.silent:
        with pytest.raises(AssertionError):
            assert_close(run(child, model, feeds), [got], 1e-3)


def test_the_report_page_is_offline_and_shows_names_as_text(browser, tmp_path):
    name = "<script>document.title = 'run'</script>"
    model = models.decoder()
    model.graph.node.add(op_type="IsNaN", input=["logits"], output=["bad"], name=name)
    model.graph.output.add(name="bad")
    page_file = tmp_path / "report.html"
    source = saved(model, tmp_path / "model.onnx")
    assert (
        command("optimize", source, source, "--ep", "webgpu", "--report", page_file).returncode == 0
    )
    with browser.new_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(page_file.as_uri())
        text = page.inner_text("body")
        assert name in text and "MultiHeadAttention" in text and "readback" in text
        assert page.title() == "model.onnx · fusions"
        assert page.locator("script").count() == 0
        assert requests == [page_file.as_uri()]
