"""Convert between the kinds of model that callers hold and our working copy."""

import copy
import os
import sys
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from fusions import files
from fusions.errors import ModelError
from fusions.files import gaps, reader, writer
from fusions.files.slots import stand_in, tensor_slots
from fusions.files.storage import inherit_storage
from fusions.files.text import text_format_of
from fusions.structure import check_arguments, put_in_order
from fusions.weights import Stored, Tensor

type PathLike = str | os.PathLike[str]
type ModelLike = Any
"""A path, an `onnx.ModelProto`, an onnx-ir model or a graphsurgeon graph."""


def to_ir(model: ModelLike) -> ir.Model:
    """Return a model that can be changed without changing the given one."""
    if isinstance(model, str | os.PathLike):
        return files.load(model)
    if isinstance(model, onnx.ModelProto):
        return reader.adopt(copy.deepcopy(model))
    if isinstance(model, ir.Model):
        try:
            own = model.clone()
        except (ValueError, RuntimeError) as error:
            raise ModelError(
                "the model reads a value before defining it; sort its graph"
            ) from error
        inherit_storage(own, model)
    elif _is_surgeon_graph(model):
        from fusions import surgeon

        own = surgeon.model_of(model)
    else:
        raise ModelError(
            f"a {type(model).__name__} is not a model; give a path, an onnx.ModelProto, "
            "an onnx-ir model or a graphsurgeon graph"
        )
    for tensor, put in tensor_slots(own):
        put(_unshared(tensor))
    reader.bind_weights(own, None)
    put_in_order(own)
    check_arguments(own)
    return own


def is_folder(model: ModelLike) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).is_dir()


def folders_of(*models: ModelLike) -> tuple[Path, ...]:
    return tuple(Path(each).parent for each in models if isinstance(each, str | os.PathLike))


def size_of(source: ModelLike, model: ir.Model) -> int:
    """Return the bytes that a model takes, given the working copy that was just made of it."""
    if isinstance(source, str | os.PathLike) and not text_format_of(Path(source)):
        stored = {t.source.path for t, _ in tensor_slots(model) if isinstance(t, Stored)}
        if stored <= {Path(source).resolve()}:
            return Path(source).stat().st_size
    return source.ByteSize() if isinstance(source, onnx.ModelProto) else writer.size_of(model)


def like(original: ModelLike, model: ir.Model) -> Any:
    """Return `model` as the kind of object that `original` is."""
    if isinstance(original, onnx.ModelProto):
        return gaps.to_proto(model)
    if _is_surgeon_graph(original):
        from fusions import surgeon

        return surgeon.graph_of(model)
    return model


def _is_surgeon_graph(model: object) -> bool:
    module = sys.modules.get("onnx_graphsurgeon")
    return module is not None and isinstance(model, module.Graph)


def _unshared(tensor: Tensor) -> Tensor:
    """Return a tensor with the same data and a name of its own, which onnx-ir will assign."""
    if isinstance(tensor, ir.TensorProtoTensor):
        return stand_in(tensor, ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape))
    own = copy.copy(tensor)
    if isinstance(own, ir.ExternalTensor):
        own.base_dir = own.base_dir or os.curdir
    return own
