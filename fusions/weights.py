"""Weights that are read, or computed from other weights, one block of rows at a time."""

import dataclasses
import hashlib
import itertools
import math
import os
import tempfile
import threading
import typing
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from fusions.errors import ModelError
from fusions.graph import Array

BLOCK_BYTES = 8 << 20
SMALL = 1 << 14
"""The number of elements up to which a tensor in memory is known by its content."""
WHOLE_BYTES = 64 << 20
"""The most that a computation which cannot go by rows may hold in memory."""

Tensor = ir.TensorProtocol


class Streamed(ir.LazyTensor):
    """A tensor that can give a range of its rows without the others."""

    def __init__(
        self, dtype: ir.DataType, shape: Sequence[int], rows: Callable[[int, int], Array]
    ) -> None:
        super().__init__(self._load, dtype, ir.Shape(shape, frozen=True))
        self.rows = rows

    def _load(self) -> Tensor:
        shape = dims(self)
        return ir.Tensor(self.rows(0, shape[0] if shape else 1).reshape(shape), self.dtype)

    def tofile(self, file: BinaryIO) -> None:
        for chunk in chunks(self):
            file.write(chunk)


@dataclasses.dataclass(frozen=True)
class Source:
    """A file that holds weights, as it was when the model was read."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "Source":
        status = path.stat()
        return cls(path.resolve(), status.st_size, status.st_mtime_ns)

    def read(self, offset: int, length: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                    raise ModelError(f"{self.path} changed after the model was read from it")
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error


class Stored(Streamed):
    """A tensor whose bytes stay in a file."""

    def __init__(
        self, dtype: ir.DataType, shape: Sequence[int], source: Source, offset: int
    ) -> None:
        super().__init__(dtype, shape, self._rows)
        self.source, self.offset = source, offset

    def _load(self) -> Tensor:
        proto = onnx.TensorProto(data_type=self.dtype, dims=dims(self), raw_data=self.tobytes())
        return ir.TensorProtoTensor(proto)

    def _rows(self, start: int, stop: int) -> Array:
        row = dims(self)[1:]
        stride = math.prod(row) * int(self.dtype.itemsize)
        data = self.source.read(self.offset + start * stride, (stop - start) * stride)
        return np.frombuffer(data, self.dtype.numpy()).reshape(stop - start, *row)

    def tobytes(self) -> bytes:
        return self.source.read(self.offset, self.nbytes)


class Derived(Streamed):
    """A tensor computed on demand. Two with the same `recipe` hold the same values."""

    def __init__(
        self,
        dtype: ir.DataType,
        shape: Sequence[int],
        rows: Callable[[int, int], Array],
        recipe: Hashable,
        *sources: Tensor,
    ) -> None:
        """`recipe` tells the computation from any other of the same sources."""
        super().__init__(dtype, shape, rows)
        self.recipe: Hashable = (recipe, *map(identity, sources))
        self.depth: int = 1 + max(
            each.depth if isinstance(each, Derived) else 0 for each in sources
        )


class Spool:
    """Keeps computed weights in a nameless file, which lasts as long as any of them."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, content: Array) -> Streamed:
        dtype, (height, *row) = content.dtype, content.shape
        with self._lock:
            offset, stride = self._file.seek(0, os.SEEK_END), content.nbytes // height
            self._file.write(np.ascontiguousarray(content).data)

        def read(start: int, stop: int) -> Array:
            with self._lock:
                self._file.seek(offset + start * stride)
                data = self._file.read((stop - start) * stride)
            return np.frombuffer(data, dtype).reshape(stop - start, *row)

        return Streamed(ir.DataType.from_numpy(dtype), content.shape, read)


def dims(tensor: Tensor) -> tuple[int, ...]:
    if type(tensor) is ir.TensorProtoTensor:  # Its `shape` is built anew each time.
        return tuple(tensor.raw.dims)
    return tensor.shape.dims  # type: ignore[return-value]


def rows(tensor: Tensor, start: int, stop: int) -> Array:
    if isinstance(tensor, Streamed):
        return tensor.rows(start, stop)
    return np.atleast_1d(tensor.numpy())[start:stop]


def blocks(tensor: Tensor, size: int = BLOCK_BYTES) -> Iterator[Array]:
    count = dims(tensor)[0] if dims(tensor) else 1
    step = max(1, size * count // max(tensor.nbytes, 1))
    for start in range(0, count, step):
        yield rows(tensor, start, min(start + step, count))


def chunks(tensor: Tensor) -> Iterator[Any]:
    """Yield a tensor's bytes as buffers of bounded size."""
    if isinstance(tensor, Stored):
        for start in range(0, tensor.nbytes, BLOCK_BYTES):
            length = min(BLOCK_BYTES, tensor.nbytes - start)
            yield tensor.source.read(tensor.offset + start, length)
    elif isinstance(tensor, Streamed):
        for block in blocks(tensor, 4 * BLOCK_BYTES):
            yield np.ascontiguousarray(block).reshape(-1).view(np.uint8)
    else:
        yield tensor.tobytes()


def digest(tensor: Tensor) -> bytes:
    hashed = hashlib.sha256()
    for chunk in chunks(tensor):
        hashed.update(chunk)
    return hashed.digest()


def identity(tensor: Tensor | Array) -> Hashable:
    """Return a key that only tensors of equal content share, without reading a large one."""
    if isinstance(tensor, np.ndarray):
        if tensor.size > SMALL or tensor.dtype.kind not in "biuf":
            return identity(ir.Tensor(tensor))
        return ir.DataType.from_numpy(tensor.dtype), tensor.shape, tensor.tobytes()
    if isinstance(tensor, Derived):
        return tensor.recipe
    if isinstance(tensor, Stored):
        return tensor.dtype, dims(tensor), tensor.source, tensor.offset
    dtype, shape = tensor.dtype, dims(tensor)
    if dtype == ir.DataType.STRING or math.prod(shape) > SMALL:
        return typing.cast(Hashable, tensor)
    return dtype, shape, tensor.tobytes()


def by_rows(
    recipe: Hashable, function: Callable[..., Array], *tensors: Tensor, shape: Sequence[int]
) -> Derived:
    """Apply a function under which each row of the result depends on that row of each tensor.

    `recipe` tells this function from any other. The result has the first tensor's type.
    """
    dtype = tensors[0].dtype

    def compute(start: int, stop: int) -> Array:
        block = function(*(rows(tensor, start, stop) for tensor in tensors))
        return block.astype(dtype.numpy(), copy=False)

    return Derived(dtype, shape, compute, recipe, *tensors)


def whole(
    recipe: Hashable, function: Callable[..., Array], *tensors: Tensor, shape: Sequence[int]
) -> Derived | None:
    """Apply any function, as `by_rows` does. Return None if that would take too much memory."""
    dtype = tensors[0].dtype
    if sum(tensor.nbytes for tensor in tensors) > WHOLE_BYTES:
        return None

    def compute(start: int, stop: int) -> Array:
        everything = function(*(tensor.numpy() for tensor in tensors)).reshape(shape)
        return np.atleast_1d(everything)[start:stop].astype(dtype.numpy(), copy=False)

    return Derived(dtype, shape, compute, (recipe, tuple(shape)), *tensors)


def transposed(matrix: Tensor) -> Derived:
    height, width = dims(matrix)

    def compute(start: int, stop: int) -> Array:
        columns = np.empty((stop - start, height), matrix.dtype.numpy())
        done = 0
        for block in blocks(matrix, BLOCK_BYTES // 8):
            columns[:, done : done + len(block)] = block[:, start:stop].T
            done += len(block)
        return columns

    return Derived(matrix.dtype, (width, height), compute, "transposed", matrix)


def stacked(parts: Sequence[Tensor]) -> Derived:
    """Join tensors along their first axis."""
    starts = [0, *itertools.accumulate(dims(part)[0] for part in parts)]

    def compute(start: int, stop: int) -> Array:
        spans = ((max(start, a) - a, min(stop, b) - a) for a, b in itertools.pairwise(starts))
        return np.concatenate([rows(p, a, b) for p, (a, b) in zip(parts, spans) if a < b])

    return Derived(parts[0].dtype, (starts[-1], *dims(parts[0])[1:]), compute, "stacked", *parts)


def scaled(tensor: Tensor, factor: Array) -> Derived:
    """Multiply by a factor that broadcasts to the tensor's shape."""
    factor = factor.astype(np.result_type(tensor.dtype.numpy(), np.float32))
    spread = np.broadcast_to(factor, dims(tensor))

    def compute(start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            product: Array = rows(tensor, start, stop) * spread[start:stop]
            return product.astype(tensor.dtype.numpy(), copy=False)

    recipe = ("scaled", factor.shape, factor.tobytes())
    return Derived(tensor.dtype, dims(tensor), compute, recipe, tensor)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Streamed | None:
    if isinstance(tensor, Stored):
        return Stored(tensor.dtype, shape, tensor.source, tensor.offset)
    return whole("reshaped", np.ravel, tensor, shape=shape)


def cast(tensor: Tensor, dtype: ir.DataType) -> Derived:
    def compute(start: int, stop: int) -> Array:
        with np.errstate(over="ignore"):
            return rows(tensor, start, stop).astype(dtype.numpy())

    return Derived(dtype, dims(tensor), compute, ("cast", dtype), tensor)
