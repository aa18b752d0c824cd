"""The user's own ONNX Runtime, in whichever flavour. `fusions` never installs one over it."""

import importlib
from typing import Any

from fusions.errors import RunError


def onnxruntime() -> Any:
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError as error:
        raise RunError(
            "no ONNX Runtime is installed; `pip install onnxruntime` adds one"
        ) from error
