"""Encode a model so that each large tensor is streamed from wherever it is."""

import contextlib
import dataclasses
import io
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.files import framing, gaps
from fusions.files.slots import Slot, slots_in, stand_in, tensor_slots
from fusions.files.storage import storage
from fusions.files.text import text_format_of
from fusions.graph import graphs
from fusions.weights import Source, Stored, Tensor

PROTOBUF_LIMIT = 2**31 - 1
_MOST_NESTED = 32 << 20
_PAGE = 1 << 16  # Tensors of a megabyte and more start on one, so that loaders can map them.


@dataclasses.dataclass
class Encoding:
    """The file that holds a model's large tensors: the model's own, or its data file."""

    model: ir.Model
    pieces: list[framing.Piece]
    is_external: bool = False

    def chunks(self) -> Iterator[Any]:
        for piece in self.pieces:
            yield from [piece] if isinstance(piece, bytes) else weights.chunks(piece)

    def referring_to(self, data: Path) -> bytes:
        """Return the model's own file, given the name of its data file."""
        offsets = self._offsets()

        def refer(tensor: Tensor) -> Tensor:
            if id(tensor) not in offsets:
                return ir.Tensor(tensor.numpy(), tensor.dtype)
            where = data.name, offsets[id(tensor)], tensor.nbytes, tensor.dtype
            return ir.ExternalTensor(*where, shape=ir.Shape(weights.dims(tensor)), name="")

        return _serialized(self.model, refer)

    def hold_small_tensors(self) -> None:
        """Take into memory what is not streamed, before the files that hold it are replaced."""
        offsets = self._offsets()
        for tensor, put in tensor_slots(self.model):
            if isinstance(tensor, weights.Streamed) and id(tensor) not in offsets:
                put(stand_in(tensor, ir.Tensor(tensor.numpy(), tensor.dtype)))

    def read_from(self, written: Source) -> None:
        """Keep the model usable after the files that it was reading from have been replaced."""
        offsets = self._offsets()
        for tensor, put in tensor_slots(self.model):
            if id(tensor) in offsets:
                stored = Stored(tensor.dtype, weights.dims(tensor), written, offsets[id(tensor)])
                put(stand_in(tensor, stored))

    def _offsets(self) -> dict[int, int]:
        """Return where each tensor's bytes go, by the tensor's `id`."""
        offsets, end = {}, 0
        for piece in self.pieces:
            offsets[id(piece)] = end
            end += framing.size([piece])
        return offsets


def encode(model: ir.Model, path: Path, external_data: bool) -> Encoding:
    if text := text_format_of(path):
        return Encoding(model, [text.write(gaps.to_proto(model)).encode()])
    large = [tensor for tensor, _ in external_slots(model)]
    if not (large and (external_data or storage(model).data_names)):
        inline = _inline(model)
        if framing.size(inline) <= PROTOBUF_LIMIT:
            return Encoding(model, inline)
    pieces: list[framing.Piece] = []
    end = 0
    for tensor in large:
        padding = -end % (_PAGE if tensor.nbytes >= 1 << 20 else 64)
        pieces += [bytes(padding), tensor]
        end += padding + tensor.nbytes
    return Encoding(model, pieces, is_external=True)


def external_slots(model: ir.Model) -> list[Slot]:
    """Return the tensors that belong in a data file.

    onnxruntime-web loads none of a subgraph from there, so those stay out unless they are many.
    """
    large = [slot for slot in tensor_slots(model) if _is_large(slot[0])]
    inner = [graph for graph in graphs(model.graph) if graph is not model.graph]
    nested = {id(tensor) for graph in inner for tensor, _ in slots_in(graph)}
    if sum(tensor.nbytes for tensor, _ in large if id(tensor) in nested) > _MOST_NESTED:
        return large
    return [slot for slot in large if id(slot[0]) not in nested]


def size_of(model: ir.Model) -> int:
    """Return the bytes that a model takes as one file."""
    return framing.size(_inline(model))


def _is_large(tensor: Tensor) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= framing.LARGE


def _serialized(model: ir.Model, substitute: Callable[[Tensor], Tensor]) -> bytes:
    """Serialize with a substitute in place of each large tensor."""
    with contextlib.ExitStack() as undo:
        for tensor, put in [slot for slot in tensor_slots(model) if _is_large(slot[0])]:
            undo.callback(put, tensor)
            put(stand_in(tensor, substitute(tensor)))
        return gaps.to_proto(model).SerializeToString(deterministic=True)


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

    return framing.edit_tensors(io.BytesIO(_serialized(model, tokenize)), splice)
