"""Make up sensible inputs for a model: valid ids, padded masks, consistent caches."""

import dataclasses
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.analysis.assumptions import dim_name
from fusions.analysis.operators import LOOKUPS, VIEWS
from fusions.conventions import caches, is_unpadded
from fusions.errors import ModelError, RunError
from fusions.fixed_sizes import length_of
from fusions.graph import Array, Type, Use, attribute, constant, kind, uses
from fusions.runtime.runner import Feed


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: int = 1
    tokens: int = 1
    past: int = 0
    pixels: int = 224
    """Each side of an image."""
    padded: bool = True
    named: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Lengths by the name of their dimension, which win over all of the above."""
    positive: bool = False
    """Whether floats lie between 0.5 and 1, for a model that takes their root or logarithm."""


USUAL = (Sizes(1, 1, 6, 64), Sizes(2, 8, 0, 32), Sizes(3, 40, 6, 96), Sizes(2, 1, 40, 224))
"""They include an empty cache, new tokens on top of a cache, and more than 32 tokens."""
UNUSUAL = (Sizes(1, 8, 8, 224), Sizes(2, 4000, 0, 256), Sizes(2, 2, 2, 2), Sizes(1, 1, 1, 1))
"""Tried if the model takes none of the usual ones."""


def timed_sizes(model: ir.Model, named: Mapping[str, int]) -> Sizes:
    decodes = not {value.name for value in model.graph.inputs}.isdisjoint(caches(model))
    return Sizes(tokens=1 if decodes else 128, past=64, padded=False, named=named)


def adapted(feed: Feed, model: ir.Model) -> Feed:
    """Give a feed's caches the type that another variant of its model takes."""
    narrow = {v.name: v.dtype for v in model.graph.inputs if v.name in caches(model)}
    return {k: v.astype(t.numpy()) if (t := narrow.get(k)) else v for k, v in feed.items()}


def read_feed(path: Path) -> Feed:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ModelError(f"cannot read {path} as an .npz file: {error}") from error


def make_feed(model: ir.Model, sizes: Sizes, seed: int = 0) -> Feed:
    rng = np.random.default_rng(seed)
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    if is_unpadded(model):  # Its attention takes no batch of several new tokens on a cache.
        batch = 1 if sizes.past and sizes.tokens > 1 and caches(model) else sizes.batch
        sizes = dataclasses.replace(sizes, padded=False, batch=batch)
    lengths = _lengths(inputs, sizes)
    return {value.name or "": _content(value, value.type, lengths, sizes, rng) for value in inputs}


def _lengths(inputs: list[ir.Value], sizes: Sizes) -> dict[str, int]:
    """Give each name one length. A name that is a formula of others is worked out later."""
    lengths = dict(sizes.named)
    names = (dim_name(dim) for value in inputs for dim in value.shape or ())
    plain = dict.fromkeys((name for name in names if name and name.isidentifier()), 1)
    for value in inputs:
        for axis, dim in enumerate(value.shape or ()):
            if (name := dim_name(dim)) and (
                name in plain or not isinstance(length_of(dim, plain), int)
            ):
                lengths.setdefault(name, _guess(value, axis, name.lower(), sizes))
    return lengths


def _guess(value: ir.Value, axis: int, name: str, sizes: Sizes) -> int:
    rank = len(value.shape or ())
    for reader, index in _readers(value, ("Cast",)):
        weight = constant(reader.inputs[1]) if index == 0 and len(reader.inputs) > 1 else None
        if weight is not None and kind(reader) == "Conv" and axis:
            channels = weight.shape.numpy()[1] * attribute(reader, "group", 1)
            return int(channels) if axis == 1 else sizes.pixels
        if weight is not None and kind(reader) == "MatMul" and axis == rank - 1:
            return int(weight.shape.numpy()[-2:][0])
    if "batch" in name or (axis == 0 and rank > 1 and "seq" not in name):
        return sizes.batch
    if "total" in name:
        return sizes.past + sizes.tokens
    if "height" in name or "width" in name:
        return sizes.pixels
    return sizes.past if "past" in name else sizes.tokens


def _readers(value: ir.Value, through: tuple[str, ...], depth: int = 6) -> Iterator[Use]:
    for reader, index in uses(value):
        if kind(reader) in through and index == 0 and depth:
            yield from _readers(reader.outputs[0], through, depth - 1)
        else:
            yield reader, index


def _content(
    value: ir.Value, declared: Any, lengths: dict[str, int], sizes: Sizes, rng: np.random.Generator
) -> Any:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        inner = _content(value, declared.elem_type, lengths, sizes, rng)
        return [inner, inner] if isinstance(declared, ir.SequenceType) else inner
    if not isinstance(declared, ir.TensorType):
        raise RunError(f"no input can be made up for {value.name!r}; give --inputs")
    found = (
        length_of(dim, lengths)
        for dim in (ir.Shape([None]) if value.shape is None else value.shape)
    )
    shape = [
        dim if isinstance(dim, int) and dim >= 0 else _guess(value, axis, "", sizes)
        for axis, dim in enumerate(found)
    ]
    name, dtype = (value.name or "").lower(), declared.dtype
    if dtype == Type.STRING:
        return rng.choice(["a", "b", "c"], shape).astype(object)
    if "mask" in name and len(shape) == 2:
        content = _padding_mask(shape, sizes)
    elif dtype == Type.BOOL:
        content = rng.random(shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, sizes.past > 0)
    elif dtype.is_floating_point():
        signed = np.prod(shape) > 4 and not sizes.positive
        content = rng.standard_normal(shape) if signed else rng.uniform(0.5, 1, shape)
    else:
        content = _integers(value, name, shape, sizes, rng)
    return np.asarray(content).astype(dtype.numpy())


def _padding_mask(shape: list[int], sizes: Sizes) -> Array:
    """Leave the first row whole, and pad the others on the left and on the right in turn."""
    mask, padding = np.ones(shape), shape[1] // 3 * sizes.padded
    mask[1::2, :padding] = 0
    mask[2::2, shape[1] - padding :] = 0
    return mask


def _integers(
    value: ir.Value, name: str, shape: list[int], sizes: Sizes, rng: np.random.Generator
) -> Array:
    tables = [
        int(table.shape.numpy()[attribute(reader, "axis", 0)])
        for reader, index in _readers(value, (*VIEWS, "Cast", "Expand", "Slice"))
        if kind(reader) in LOOKUPS and index == 1
        if (table := _table_of(reader))
    ]
    if "position" in name and shape:
        starts = sizes.past + rng.integers(0, 4, [*shape[:-1], 1]) * sizes.padded
        return (starts + np.arange(shape[-1])) % min(tables, default=1 << 30)
    if tables:
        return rng.integers(0, max(1, min(tables)), shape)
    if "len" in name:
        return np.full(shape, sizes.tokens)
    return (
        rng.integers(1, 3 if np.prod(shape) <= 4 else 50, shape)
        if "type" not in name
        else np.zeros(shape)
    )


def _table_of(lookup: ir.Node) -> ir.TensorProtocol | None:
    """A quantized table may be reshaped on the way, but has a row of scales for each of its own."""
    return constant(lookup.inputs[0 if kind(lookup) == "Gather" else 2])
