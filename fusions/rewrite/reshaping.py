"""Build the nodes that give a tensor another shape."""

from collections.abc import Sequence

import onnx_ir as ir

from fusions.analysis.dims import Dim, Shape
from fusions.analysis.shapes import vanishes_with
from fusions.rewrite.lengths import sizes
from fusions.rewrite.match import Match


def reshape(m: Match, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
    """Give a value another shape, by the cheapest means that is right for every size."""
    source, shape = m.shape(value), tuple(shape)
    if source == shape:
        return value
    if constant_target(m, source, shape) is None:
        if (axes := extra_ones(shape, source)) is not None:
            return m.op.Unsqueeze(value, axes=axes)
        if (axes := extra_ones(source, shape)) is not None:
            return m.op.Squeeze(value, axes=axes)
    return plain_reshape(m, value, shape)


def plain_reshape(m: Match, value: ir.Value, shape: Shape) -> ir.Value:
    source = m.shape(value)
    if (target := constant_target(m, source, shape)) is not None:
        return m.vouch(m.op.Reshape(value, target), shape)
    copying = _copying(source, shape)
    # A computed 0 copies the source's length, which is right only if that is 0 too.
    if all(
        m.sizes.positive(dim) or (axis < len(source) and vanishes_with(source[axis], dim))
        for axis, dim in enumerate(shape)
    ):
        return m.vouch(m.op.Reshape(value, sizes(m, copying)), shape)
    m.require(m.opset >= 14, "a length may be 0, which Reshape takes only from opset 14")
    return m.vouch(m.op.Reshape(value, sizes(m, shape), allowzero=1), shape)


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
    return m.vouch(m.op.Expand(value, sizes(m, target)), shape)


def _copying(source: Shape, shape: Shape) -> Shape:
    return tuple(
        0 if not isinstance(dim, int) and source[axis : axis + 1] == (dim,) else dim
        for axis, dim in enumerate(shape)
    )


def extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """Return the axes of length 1 whose removal turns one shape into the other."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(axes) :][:1] != (dim,):
            axes.append(axis)
    fits = len(longer) - len(axes) == len(shorter) and all(longer[axis] == 1 for axis in axes)
    return axes if fits else None
