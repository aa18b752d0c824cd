"""onnxruntime-web in Node, on Chromium's WebGPU library and the Vulkan driver of this machine.

Without a GPU, Chromium takes only its own software adapter, which has no fp16. Lavapipe has it.
"""

import subprocess
from pathlib import Path

from fusions.runtime import web
from fusions.runtime.web.browser import Browser


def runner(installation, package):
    line = ["node", Path(__file__).with_suffix(".mjs"), *web.__path__, installation, package]

    def start(address):
        process = subprocess.Popen([*line, address], stderr=subprocess.DEVNULL)
        browser.callback(process.wait)
        browser.callback(process.terminate)

    browser = Browser(package, start, patience=120)
    return browser
