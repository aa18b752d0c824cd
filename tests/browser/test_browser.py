"""What the commands do in the installed Chromium."""

import subprocess
import sys
import urllib.error
import urllib.request

import models
import numpy as np
import pytest
from helpers import assert_close, command, feeds_for, parse, run, saved
from playwright.sync_api import sync_playwright

import fusions
from fusions.errors import RunError
from fusions.providers.names import WEBGPU
from fusions.runtime.feeds import Sizes
from fusions.runtime.runner import Setup

pytestmark = pytest.mark.extended
RUNTIME = "onnxruntime-web@1.31.1"
ONES = ", ".join("1" * 512)


@pytest.fixture(scope="module")
def browser(chromium):
    program, *flags = chromium
    with sync_playwright() as playwright:
        wanted = [each for each in flags if not each.startswith("--remote-debugging")]
        yield playwright.chromium.launch(executable_path=program, args=wanted)


@pytest.fixture
def pair(tmp_path):
    original = saved(models.encoder(layers=1), tmp_path / "a.onnx")
    fusions.optimize(original, "js").save(tmp_path / "b.onnx")
    return original, tmp_path / "b.onnx"


@pytest.mark.parametrize(("ep", "backend"), [("webgpu", "native WebGPU"), ("js", "JSEP")])
def test_verify_and_bench_say_what_ran(ep, backend, pair, chromium):
    for name, more in (("verify", ()), ("bench", ("--rounds", 2, "--dim", "sequence=8"))):
        done = command(name, *pair, "--browser", "--ep", ep, "--runtime", RUNTIME, *more)
        assert done.returncode == 0, done.stderr
        assert f"{backend} (onnxruntime-web 1.31.1, Chrome" in done.stdout
        assert "adapter" in done.stdout


def test_the_served_page_shows_the_outcome_and_nothing_else_is_served(pair, browser):
    line = [sys.executable, "-m", "fusions", "verify", *pair, "--serve", "--runtime", RUNTIME]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[1]
            assert address.startswith("http://127.0.0.1:")
            with pytest.raises(urllib.error.HTTPError, match="404"):
                urllib.request.urlopen(f"{address}a.onnx")
            with browser.new_page() as page:
                page.goto(address)
                page.get_by_text("Verified on native WebGPU").wait_for(timeout=120_000)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_captured_result_with_integer_inputs_replays(runner_of, child):
    model = models.encoder()
    result = fusions.optimize(
        model, "webgpu", graph_capture=True, dims={"batch": 2, "sequence": 12}
    )
    feeds = feeds_for(model, [Sizes(batch=2, tokens=12)] * 6)
    setup = Setup(WEBGPU, enable_int64=True, graph_capture=True)
    got = runner_of(RUNTIME).run(result.model.SerializeToString(), setup, feeds)
    assert not [each for each in got if isinstance(each, RunError)]
    assert_close(run(child, model, feeds), got)


def test_a_subgraphs_tensors_load_beside_external_data(runner_of, child, tmp_path):
    model = parse(f"""g (float[512] x, bool c) => (float[512] y) <float[512] w = {{{ONES}}}> {{
        y = If(c) <then_branch = a () => (float[512] p) <float[512] v = {{{ONES}}}> {{
                       s = Sin(x)  p = Add(s, v) }},
                   else_branch = b () => (float[512] q) {{ q = Sub(w, x) }}> }}""")
    fusions.optimize(model).save(result := tmp_path / "m.onnx", external_data=True)
    feeds = [{"x": np.ones(512, np.float32), "c": np.array(each)} for each in (True, False)]
    assert (tmp_path / "m.onnx_data").exists()
    assert_close(run(child, model, feeds), runner_of(RUNTIME).run(result, Setup(), feeds))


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
