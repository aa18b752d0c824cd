"""Messages to and from the page: a length, that much JSON, and the bytes of its tensors."""

import json
from typing import Any

import numpy as np

from fusions.errors import RunError


def encode(message: object) -> bytes:
    data = bytearray()

    def describe(content: Any) -> object:
        if not isinstance(content, np.ndarray) or content.dtype.kind not in "biuf":
            raise RunError("a browser can be fed only tensors of numbers")
        start = len(data)
        data.extend(content.tobytes())
        return {"tensor": content.dtype.name, "dims": content.shape, "span": [start, len(data)]}

    head = json.dumps(message, default=describe).encode()
    return len(head).to_bytes(4, "little") + head + data


def decode(frame: bytes) -> Any:
    end = 4 + int.from_bytes(frame[:4], "little")
    data = memoryview(frame)[end:]

    def restore(found: dict[str, Any]) -> object:
        if found.keys() != {"tensor", "dims", "span"}:
            return found
        return np.frombuffer(data[slice(*found["span"])], found["tensor"]).reshape(found["dims"])

    return json.loads(frame[4:end], object_hook=restore)
