"""Edit the large tensors of a serialized model by walking protobuf's framing alone.

Only fields of at least `LARGE` bytes are entered; all others are copied as they are, and the
protobuf library parses what comes out.
"""

import io
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from fusions.errors import ModelError
from fusions.weights import Tensor

LARGE = 1024
MAX_NESTING = 24
"""Levels of subgraphs. Each costs three of the hundred levels that protobuf parsers allow."""

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

# For each message, the field numbers that can lead to a tensor, and what they hold.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


Piece = bytes | Tensor
"""Part of a file. A tensor stands for its bytes, which are produced only on writing."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    body: int
    end: int


TensorEdit = Callable[[BinaryIO, list[Field]], list[Piece] | None]
"""Given a tensor's fields, returns its new encoding, or None to keep it."""


def edit_tensors(stream: BinaryIO, edit: TensorEdit) -> list[Piece]:
    """Return the model in `stream` with `edit` applied to each large tensor."""
    return _edit(stream, 0, stream.seek(0, io.SEEK_END), "model", edit, depth=0)


def span(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def size(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def delimited(number: int, body: list[Piece]) -> list[Piece]:
    return [_varint(number << 3 | DELIMITED) + _varint(size(body)), *body]


def too_deep() -> ModelError:
    return ModelError(f"its subgraphs nest deeper than the limit of {MAX_NESTING} levels")


def _edit(
    stream: BinaryIO, start: int, end: int, message: str, edit: TensorEdit, depth: int
) -> list[Piece]:
    if message == "tensor":
        return edit(stream, list(_fields(stream, start, end))) or [span(stream, start, end)]
    if depth > 3 * (MAX_NESTING + 1):
        raise too_deep()
    pieces: list[Piece] = []
    for field in _fields(stream, start, end):
        if field.end - field.body < LARGE or field.number not in _ROUTES[message]:
            continue
        inner = _ROUTES[message][field.number]
        pieces.append(span(stream, start, field.start))
        pieces += delimited(
            field.number, _edit(stream, field.body, field.end, inner, edit, depth + 1)
        )
        start = field.end
    return [*pieces, span(stream, start, end)]


def _fields(stream: BinaryIO, start: int, end: int) -> Iterator[Field]:
    while start < end:
        head = span(stream, start, min(start + 20, end))
        tag, used = _read_varint(head, 0)
        number, wire_type = tag >> 3, tag & 7
        if wire_type == DELIMITED:
            length, used = _read_varint(head, used)
        elif wire_type == VARINT:
            length = _read_varint(head, used)[1] - used
        elif wire_type in (FIXED32, FIXED64):
            length = 4 if wire_type == FIXED32 else 8
        else:
            raise ModelError(f"it is not an ONNX model (byte {start} starts no protobuf field)")
        field = Field(number, wire_type, start, start + used, start + used + length)
        if field.end > end:
            raise _truncated()
        yield field
        start = field.end


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise _truncated()


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _truncated() -> ModelError:
    return ModelError("it is truncated, or is not an ONNX model (a field runs past its end)")
