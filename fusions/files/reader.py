"""Read a model, leaving its large tensors where they are."""

import functools
import math
import os
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf import message, text_format

from fusions.errors import ModelError
from fusions.files import framing, gaps
from fusions.files.entries import chain
from fusions.files.slots import stand_in, tensor_slots
from fusions.files.storage import DATA_SUFFIX, storage
from fusions.files.text import text_format_of
from fusions.structure import check_arguments, put_in_order
from fusions.weights import Source, Stored, Tensor, dims

_IN_MODEL_FILE = "<model file>"
_IR_VERSION_TAG = b"\x08"
"""The first byte of a serialized model."""
_RAW_DATA = 9
# Packed fields whose encoding is the same as raw data's, by the element type that uses them.
_RAW_LIKE: dict[int, int] = {onnx.TensorProto.FLOAT: 4, onnx.TensorProto.DOUBLE: 10}


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a model file, binary or text. Raise `ModelError`, naming the cause, if it is bad."""
    path = Path(path)
    try:
        return adopt(_parse(path), path)
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"cannot read {path}: {error}") from error


def adopt(proto: onnx.ModelProto, path: Path | None = None) -> ir.Model:
    """Check and convert a model whose external data lies beside `path`. It takes over `proto`."""
    if not (proto.HasField("graph") and proto.ir_version and proto.opset_import):
        raise ModelError("it is not a complete ONNX model (no graph, IR version or opset)")
    try:
        model = gaps.from_proto(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        raise gaps.invalid(error) from error
    storage(model).names = chain(path) if path else []
    bind_weights(model, path)
    put_in_order(model)
    check_arguments(model)
    return model


def bind_weights(model: ir.Model, path: Path | None) -> None:
    """Check the size of every tensor, and point those that are in files at their bytes."""
    locate = functools.cache(functools.partial(_locate, model, path))
    for tensor, put in tensor_slots(model):
        if isinstance(tensor, ir.ExternalTensor):
            source = locate(os.fspath(tensor.location), os.fspath(tensor.base_dir))
            put(stand_in(tensor, _stored(tensor, source)))
        elif isinstance(tensor, ir.TensorProtoTensor):
            _check_inline(tensor)


def data_locations(path: Path) -> set[str] | None:
    """Return the data files that a model names. None if the file, by any name, is no model."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            if stream.read(1) != _IR_VERSION_TAG and not text_format_of(path):
                return None
        proto = _parse(path)
        found = {each.value for each in gaps.external_entries(proto) if each.key == "location"}
    except (OSError, ModelError):
        return None
    return found - {_IN_MODEL_FILE} if proto.HasField("graph") else None


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if text := text_format_of(path):
            return text.read(path.read_text("utf-8-sig"))
        with path.open("rb") as stream:
            _reject_impostors(stream.read(256))
            pieces = framing.edit_tensors(stream, _leave_on_disk)
        return onnx.ModelProto.FromString(b"".join(p for p in pieces if isinstance(p, bytes)))
    except message.DecodeError as error:
        raise ModelError(f"it is damaged, or is not an ONNX model ({error})") from error
    except (onnx.parser.ParseError, text_format.ParseError, UnicodeDecodeError) as error:
        raise ModelError(f"it is not valid ONNX text: {' '.join(str(error).split())}") from error


def _reject_impostors(head: bytes) -> None:
    if not head:
        raise ModelError("it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the model; run `git lfs pull`")
    if head[4:8] == b"ORTM":
        raise ModelError("it is in the ORT format; optimize the .onnx file that it was made from")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelError("it is an HTML page, not a model; download the raw file")


def _leave_on_disk(stream: BinaryIO, fields: list[framing.Field]) -> list[framing.Piece] | None:
    """Turn a tensor's data into a reference to where it lies in the model file."""
    data = max(fields, key=lambda field: field.end - field.body)
    if data.wire_type != framing.DELIMITED or data.end - data.body < framing.LARGE:
        return None
    if sum(field.number in (data.number, _RAW_DATA) for field in fields) > 1:
        return None
    before = framing.span(stream, fields[0].start, data.start)
    tensor = onnx.TensorProto.FromString(before + framing.span(stream, data.end, fields[-1].end))
    is_raw = data.number in (_RAW_DATA, _RAW_LIKE.get(tensor.data_type))
    if not is_raw or tensor.external_data or tensor.data_type == onnx.TensorProto.STRING:
        return None
    tensor.data_location = onnx.TensorProto.EXTERNAL
    reference = {"location": _IN_MODEL_FILE, "offset": data.body, "length": data.end - data.body}
    for key, value in reference.items():
        tensor.external_data.add(key=key, value=str(value))
    return [tensor.SerializeToString()]


def _locate(model: ir.Model, path: Path | None, location: str, base: str) -> Source:
    if path is not None and location == _IN_MODEL_FILE:
        return Source.at(path)
    if path is None and not base:
        raise ModelError(f"its weights are in {location!r}; load them, or pass the model's path")
    folder = Path(base) if path is None else path.parent
    # A model cache links each file of a snapshot into one shared folder of blobs.
    homes = {folder.resolve(), (path.resolve().parent if path else folder.resolve())}
    data = folder / location
    if ".." in Path(location).parts or not any(map(data.resolve().is_relative_to, homes)):
        raise ModelError(f"its data path {location!r} leaves the model's folder")
    if not data.is_file():
        raise ModelError(f"its data file {data} is missing")
    storage(model).data_names.update(chain(data))
    if path is not None and (usual := DATA_SUFFIX.match(location.removeprefix(path.name))):
        storage(model).suffix = usual[1]
    return Source.at(data)


def _stored(tensor: ir.ExternalTensor, source: Source) -> Tensor:
    offset = tensor.offset or 0
    if _is_untyped(tensor) or tensor.length not in (None, 0, tensor.nbytes):
        raise _misfit(tensor)
    if offset + tensor.nbytes > source.size:
        raise ModelError(
            f"its data file {source.path} is too short: tensor {tensor.name!r} ends at byte "
            f"{offset + tensor.nbytes:,} of {source.size:,}"
        )
    return Stored(tensor.dtype, dims(tensor), source, offset)


def _check_inline(tensor: ir.TensorProtoTensor) -> None:
    try:
        if _is_untyped(tensor):
            raise _misfit(tensor)
        if not 0 < 8 * len(tensor.raw.raw_data) == math.prod(dims(tensor)) * tensor.dtype.bitwidth:
            tensor.numpy()
    except (ValueError, TypeError, AssertionError) as error:
        raise _misfit(tensor) from error


def _is_untyped(tensor: Tensor) -> bool:
    unsized = (ir.DataType.UNDEFINED, ir.DataType.STRING)
    return tensor.dtype in unsized or min(dims(tensor), default=0) < 0


def _misfit(tensor: Tensor) -> ModelError:
    return ModelError(f"the data of tensor {tensor.name!r} does not fit its type and shape")
