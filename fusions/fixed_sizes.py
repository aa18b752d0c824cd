"""Fix the sizes of a model's inputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fusions.analysis.assumptions import axis_names, dim_name
from fusions.analysis.facts import Facts
from fusions.errors import OptionError, unknown


def fix_sizes(
    model: ir.Model, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> None:
    """Give named dimensions and whole inputs their lengths. A name means the same everywhere,
    unless the shapes that are given say otherwise."""
    inputs = {value.name or "": value for value in model.graph.inputs}
    declared = axis_names(model).values()
    for name in dims:
        if name not in declared:
            raise unknown("dimension", name, declared)
    if any(length < 0 for length in (*dims.values(), *(n for s in shapes.values() for n in s))):
        raise OptionError("a length cannot be negative")
    implied: dict[str | None, set[int]] = defaultdict(set)
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        old = inputs[name].shape or ir.Shape(shape)
        stated = (length_of(dim, dims) for dim in old)
        if len(old) != len(shape) or any(
            isinstance(a, int) and 0 <= a != b for a, b in zip(stated, shape)
        ):
            raise OptionError(f"input {name!r} has shape {old}, which cannot become {list(shape)}")
        for dim, length in zip(old, shape):
            implied[dim_name(dim)].add(length)
        inputs[name].shape = ir.Shape(shape)
    lengths = {name: min(found) for name, found in implied.items() if name and len(found) == 1}
    for value in inputs.values():
        if value.shape is not None:
            value.shape = ir.Shape([length_of(dim, {**lengths, **dims}) for dim in value.shape])


def declare_outputs(model: ir.Model, facts: Facts) -> None:
    """Write into the outputs' declarations the lengths that fixed inputs have fixed."""
    for value in model.graph.outputs:
        found = facts[value].shape
        if found is not None and value.shape is not None and len(found) == len(value.shape):
            value.shape = ir.Shape(
                [a if isinstance(a, int) else b for a, b in zip(found, value.shape)]
            )


def length_of(dim: int | ir.SymbolicDim, lengths: Mapping[str, int]) -> int | ir.SymbolicDim:
    """Look a dimension up, or work it out if its name is a formula such as `past + new`."""
    name = dim_name(dim)
    if name is None or isinstance(dim, int):
        return dim
    if name in lengths or name.isidentifier():
        return lengths.get(name, dim)
    try:
        found = dim.evaluate(lengths)
    except ValueError:
        return dim
    return found if isinstance(found, int) else dim
