"""Build the nodes that compute symbolic dimensions, and those that give a tensor a shape."""

import functools
from collections.abc import Sequence
from itertools import groupby

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Atom, Dim, Shape
from fusions.analysis.shapes import vanishes_with
from fusions.graph import Type
from fusions.rewrite.carriers import Axis
from fusions.rewrite.match import Match, Refusal


def shape_of(m: Match, value: ir.Value) -> ir.Value:
    """Build Shape, on the device if its operand is there. Shape rejects some types there."""
    placement, shape = m.workspace.placement, m.op.Shape(value)
    stranded = (node := shape.producer()) is not None and placement.falls_back(node)
    if stranded and (placement.is_on_device(value) or not m.target.cpu_fallback):
        cast = m.cast(value, Type.FLOAT)
        if placement.is_on_device(cast):
            return m.op.Shape(cast)
    return shape


def size(m: Match, dim: Dim, *, vector: bool = False) -> ir.Value:
    """Compute one dimension as an int64 scalar, or as a vector of one element."""

    def number(content: int) -> ir.Value:
        return m.constant([content] if vector else content)

    def factor(atom: Atom) -> ir.Value:
        if _carrier(m, dims.of(atom)):
            return size(m, dims.of(atom), vector=vector)
        name = {"min": "Min", "max": "Max", "floordiv": "Div"}.get(atom.op)
        if name is None or (name == "Div" and not m.sizes.at_most(0, atom.args[0])):
            raise Refusal(f"no tensor at hand has the length {atom}")
        return m.emit(name, *(size(m, arg, vector=vector) for arg in atom.args))[0]

    if isinstance(dim, int):
        return number(dim)
    if carrier := _carrier(m, dim):
        return m.op.Gather(shape_of(m, carrier[0]), number(carrier[1]))
    terms = []
    for monomial, coefficient in dims.ordered_terms(dim):
        scale = [number(coefficient)] if coefficient != 1 or not monomial else []
        terms.append(functools.reduce(m.op.Mul, [*map(factor, monomial), *scale]))
    return functools.reduce(m.op.Add, terms)


def sizes(m: Match, shape: Sequence[Dim]) -> ir.Value:
    """Compute several dimensions as an int64 vector."""

    def source(dim: Dim) -> object:
        carrier = None if isinstance(dim, int) else _carrier(m, dim)
        return int if isinstance(dim, int) else carrier and carrier[0]

    parts = []
    for origin, group in groupby(shape, source):
        run = tuple(group)
        if isinstance(origin, ir.Value):
            whole = shape_of(m, origin)
            axes = [m.shape(origin).index(dim) for dim in run]
            parts.append(whole if run == m.shape(origin) else m.op.Gather(whole, axes))
        elif (numbers := dims.static(run)) is not None:
            parts.append(m.constant(numbers))
        else:
            parts += [size(m, dim, vector=True) for dim in run]
    if len(parts) > 1:
        return m.op.Concat(*parts, axis=0)
    return parts[0] if parts else m.constant(())


def reshape(m: Match, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
    """Give a value another shape, by the cheapest means that is right for every size."""
    source, shape = m.shape(value), tuple(shape)
    if source == shape:
        return value
    if constant_target(m, source, shape) is None:
        if (axes := _extra_ones(shape, source)) is not None:
            return m.op.Unsqueeze(value, axes=axes)
        if (axes := _extra_ones(source, shape)) is not None:
            return m.op.Squeeze(value, axes=axes)
    return plain_reshape(m, value, shape)


def plain_reshape(m: Match, value: ir.Value, shape: Shape) -> ir.Value:
    source = m.shape(value)
    if (target := constant_target(m, source, shape)) is not None:
        return m.op.Reshape(value, target)
    copying = _copying(source, shape)
    # A computed 0 copies the source's length, which is right only if that is 0 too.
    if all(
        m.sizes.positive(dim) or (axis < len(source) and vanishes_with(source[axis], dim))
        for axis, dim in enumerate(shape)
    ):
        return m.op.Reshape(value, sizes(m, copying))
    m.require(m.workspace.opset >= 14, "a length may be 0, which Reshape takes only from opset 14")
    return m.op.Reshape(value, sizes(m, shape), allowzero=1)


def constant_target(m: Match, source: Shape, shape: Shape) -> list[int] | None:
    """Return a target of numbers, with 0 for a length that is kept and -1 for one inferred."""
    target = _copying(source, shape)
    free = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
    others = [dim for axis, dim in enumerate(shape) if axis not in free]
    if 0 in shape or len(free) > 1 or (free and not all(map(m.sizes.positive, others))):
        return None
    return [dim if isinstance(dim, int) else -1 for dim in target]


def transpose(m: Match, value: ir.Value, perm: Sequence[int]) -> ir.Value:
    return value if list(perm) == sorted(perm) else m.op.Transpose(value, perm=list(perm))


def swap_last_two(m: Match, value: ir.Value) -> ir.Value:
    *others, rows, columns = range(len(m.shape(value)))
    return transpose(m, value, (*others, columns, rows))


def with_rank(m: Match, value: ir.Value, rank: int) -> ir.Value:
    """Add the leading axes of length 1 that broadcasting would."""
    return reshape(m, value, (1,) * (rank - len(m.shape(value))) + m.shape(value))


def expand(m: Match, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
    """Broadcast a value whose every axis is known to have length 1 or the one in `shape`."""
    value, shape = with_rank(m, value, len(shape)), tuple(shape)
    if m.shape(value) == shape:
        return value
    target = [1 if have == want else want for have, want in zip(m.shape(value), shape)]
    expanded = m.op.Expand(value, sizes(m, target))
    m.facts[expanded] = m.fact(expanded)._replace(shape=shape)
    return expanded


def _copying(source: Shape, shape: Shape) -> Shape:
    return tuple(
        0 if not isinstance(dim, int) and source[axis : axis + 1] == (dim,) else dim
        for axis, dim in enumerate(shape)
    )


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """Return the axes of length 1 whose removal turns one shape into the other."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(axes) :][:1] != (dim,):
            axes.append(axis)
    fits = len(longer) - len(axes) == len(shorter) and all(longer[axis] == 1 for axis in axes)
    return axes if fits else None


def _carrier(m: Match, dim: Dim) -> Axis | None:
    """Find a tensor with an axis of this length, unless the inputs' lengths give it anyway."""
    carriers = m.workspace.carriers
    if found := carriers.of_input(m.graph, dim):
        return found
    if all(carriers.of_input(m.graph, dims.of(atom)) for atom in dims.atoms(dim)):
        return None
    return carriers.find(m.graph, dim, m.is_ready)
