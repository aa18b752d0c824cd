"""The text forms of a model, by the suffix of its file."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf import text_format


class TextFormat(NamedTuple):
    read: Callable[[str], onnx.ModelProto]
    write: Callable[[onnx.ModelProto], str]


_ONNX = TextFormat(onnx.parser.parse_model, onnx.printer.to_text)
_PROTOBUF = TextFormat(lambda text: text_format.Parse(text, onnx.ModelProto()), str)

_BY_SUFFIX = {".onnxtxt": _ONNX, ".onnxtext": _ONNX, ".textproto": _PROTOBUF}


def text_format_of(path: Path) -> TextFormat | None:
    return _BY_SUFFIX.get(path.suffix.lower())
