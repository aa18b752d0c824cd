"""Write a model, streaming each large tensor from wherever it is."""

import contextlib
import io
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.errors import WriteError
from fusions.files import atomic, framing, gaps
from fusions.files.slots import stand_in, tensor_slots
from fusions.files.storage import storage
from fusions.files.text import text_format_of
from fusions.weights import Source, Stored, Tensor

PROTOBUF_LIMIT = 2**31 - 1
_PAGE = 1 << 16  # Tensors of a megabyte and more start on one, so that loaders can map them.

Offsets = dict[int, int]
"""Where each tensor's bytes went, by the tensor's `id`."""


def save(model: ir.Model, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
    """Write a model atomically. `path` may be the file that it was read from.

    Weights go to a file beside it if they came from one, if asked, or if 2 GB forces it.
    """
    path = Path(path)
    if text := text_format_of(path):
        with atomic.replacing(path) as file:
            file.write(text.write(gaps.to_proto(model)).encode())
        return
    origin = storage(model)
    in_place = path.resolve() == origin.model
    large = [tensor for tensor, _ in tensor_slots(model) if _is_large(tensor)]
    data = path.with_name(path.name + origin.suffix)
    if not in_place and origin.data_files & {path.resolve(), data.resolve()}:
        raise WriteError(f"cannot write {path}: that would overwrite the input's data file")
    if in_place:
        _read_small_tensors(model)
    inline = None if large and (external_data or origin.data_files) else _inline(model)
    if inline is not None and framing.size(inline) <= PROTOBUF_LIMIT:
        data, offsets = path, _write(inline, path, durable=in_place)
    else:
        offsets = _write_pair(model, large, path, data, durable=in_place)
    if in_place:
        _repoint(model, Source.at(data), offsets)


def _is_large(tensor: Tensor) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= framing.LARGE


@contextlib.contextmanager
def _substituted(model: ir.Model, substitute: Callable[[Tensor], Tensor]) -> Iterator[None]:
    slots = [(tensor, put) for tensor, put in tensor_slots(model) if _is_large(tensor)]
    try:
        for tensor, put in slots:
            put(stand_in(tensor, substitute(tensor)))
        yield
    finally:
        for tensor, put in slots:
            put(tensor)


def _inline(model: ir.Model) -> list[framing.Piece]:
    """Serialize with a token in place of each large tensor's data, then splice the tensors in."""
    tensors: dict[bytes, Tensor] = {}

    def tokenize(tensor: Tensor) -> Tensor:
        token = uuid.uuid4().bytes.ljust(framing.LARGE)
        tensors[token] = tensor
        content = ir.Tensor(np.frombuffer(token, np.uint8))
        return ir.LazyTensor(lambda: content, tensor.dtype, ir.Shape(weights.dims(tensor)))

    def splice(stream: BinaryIO, fields: list[framing.Field]) -> list[framing.Piece]:
        pieces: list[framing.Piece] = []
        for field in fields:
            tensor = tensors.get(framing.span(stream, field.body, field.end))
            if tensor is None:
                pieces.append(framing.span(stream, field.start, field.end))
            else:
                pieces += framing.delimited(field.number, [tensor])
        return pieces

    with _substituted(model, tokenize):
        skeleton = gaps.to_proto(model).SerializeToString(deterministic=True)
    return framing.edit_tensors(io.BytesIO(skeleton), splice)


def _write(pieces: list[framing.Piece], path: Path, *, durable: bool) -> Offsets:
    offsets = {}
    with atomic.replacing(path, durable=durable) as file:
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                offsets[id(piece)] = file.tell()
                file.writelines(weights.chunks(piece))
    return offsets


def _write_pair(
    model: ir.Model, large: list[Tensor], path: Path, data: Path, *, durable: bool
) -> Offsets:
    """Write a model and its data file so that `path` is a whole model at every instant.

    Two files cannot be renamed at once. Where an old data file is in the way, the new model
    first refers to a spare copy of the new data, and only then does the old data go.
    """
    pieces: list[framing.Piece] = []
    end = 0
    for tensor in large:
        padding = -end % (_PAGE if tensor.nbytes >= 1 << 20 else 64)
        pieces += [bytes(padding), tensor]
        end += padding + tensor.nbytes

    def write_model(location: Path) -> None:
        def refer(tensor: Tensor) -> Tensor:
            where = location.name, offsets[id(tensor)], tensor.nbytes
            return ir.ExternalTensor(
                *where, tensor.dtype, shape=ir.Shape(weights.dims(tensor)), name=""
            )

        with _substituted(model, refer):
            encoded = gaps.to_proto(model).SerializeToString(deterministic=True)
        _write([encoded], path, durable=durable)

    if not (path.exists() and data.exists()):
        offsets = _write(pieces, data, durable=durable)
        write_model(data)
        return offsets
    spare = atomic.scratch_name(data)
    offsets = _write(pieces, spare, durable=durable)
    old = path.stat()
    try:
        # Both copies are on disk before anything is replaced, so a full disk changes nothing.
        with atomic.replacing(data, durable=durable) as file:
            atomic.append(spare, file)
            write_model(spare)
    finally:
        if os.path.samestat(old, path.stat()):
            spare.unlink()
    write_model(data)
    spare.unlink()
    return offsets


def _read_small_tensors(model: ir.Model) -> None:
    """Take into memory what will be inlined, before the files that it comes from are replaced."""
    for tensor, put in tensor_slots(model):
        if isinstance(tensor, weights.Streamed) and not _is_large(tensor):
            put(stand_in(tensor, ir.Tensor(tensor.numpy(), tensor.dtype)))


def _repoint(model: ir.Model, source: Source, offsets: Offsets) -> None:
    """Keep the model usable after the files that it was reading from have been replaced."""
    for tensor, put in tensor_slots(model):
        if id(tensor) in offsets:
            stored = Stored(tensor.dtype, weights.dims(tensor), source, offsets[id(tensor)])
            put(stand_in(tensor, stored))
