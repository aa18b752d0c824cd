"""Build the nodes that compute symbolic dimensions."""

import functools
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Atom, Dim, Shape
from fusions.graph import FLOATS, Array, Type, uses
from fusions.rewrite.match import Match


def shape_of(m: Match, value: ir.Value) -> ir.Value:
    """Build Shape, on the device if its operand is there. Shape rejects some types there."""
    placement, readers = m.placement, [node for node, _ in uses(value) if node.graph is m.graph]
    if (
        value.is_graph_input()
        and m.dtype(value) in FLOATS
        and all(map(placement.falls_back, readers))
    ):
        casts = (node.outputs[0] for node in readers if node.op_type == "Cast")
        value = next(filter(m.is_ready, casts), value)  # The input would be uploaded for this.
    shape = m.op.Shape(value)
    stranded = (node := shape.producer()) is not None and placement.falls_back(node)
    if stranded and (placement.is_on_device(value) or not m.target.cpu_fallback):
        cast = m.cast(value, Type.FLOAT)
        if placement.is_on_device(cast):
            return m.op.Shape(cast)
    return shape


def size(m: Match, dim: Dim, dtype: Type = Type.INT64) -> ir.Value:
    """Compute one dimension, as a scalar."""
    if isinstance(dim, int):
        return m.constant(dim, dtype)
    return m.looked_up((dim, dtype), lambda: m.cast(_Arithmetic(m).one(dim), dtype))


def sizes(m: Match, shape: Sequence[Dim], dtype: Type = Type.INT64) -> ir.Value:
    """Compute several dimensions, as a vector."""
    if (numbers := dims.static(shape)) is not None:
        return m.constant(numbers, dtype)
    shape = tuple(shape)
    return m.looked_up((shape, dtype), lambda: m.cast(_Arithmetic(m).several(shape), dtype))


def host_type(m: Match) -> Type:
    """Return a type that keeps arithmetic on the CPU, where its results are read."""
    return Type.UINT64 if m.target.enable_int64 and m.target.cpu_fallback else Type.INT64


class _Arithmetic:
    """Builds formulas of lengths."""

    def __init__(self, m: Match) -> None:
        self.m, self.dtype = m, host_type(m)

    def several(self, shape: Shape) -> ir.Value:
        m = self.m

        def source(dim: Dim) -> object:
            witness = None if isinstance(dim, int) else m.witness(dim)
            return int if isinstance(dim, int) else witness and witness[0]

        parts = []
        for origin, group in groupby(shape, source):
            run = tuple(group)
            if isinstance(origin, ir.Value) and run == shape == m.shape(origin):
                return shape_of(m, origin)
            if isinstance(origin, ir.Value):
                axes, whole = [m.shape(origin).index(dim) for dim in run], self._shape(origin)
                parts.append(whole if run == m.shape(origin) else m.op.Gather(whole, axes))
            elif origin is int:
                parts.append(self._numbers(np.array(run)))
            else:
                parts += [self.one(dim, (1,)) for dim in run]
        return m.op.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def one(self, dim: Dim, shape: tuple[int, ...] = ()) -> ir.Value:
        m = self.m
        if isinstance(dim, int):
            return self._numbers(np.full(shape, dim))
        if witness := m.witness(dim):
            return m.op.Gather(self._shape(witness[0]), np.full(shape, witness[1], np.int64))
        terms = []
        for monomial, coefficient in dims.ordered_terms(dim):
            factors = [self._atom(atom, shape) for atom in monomial]
            factors += [self.one(coefficient, shape)] if coefficient != 1 or not monomial else []
            terms.append(functools.reduce(m.op.Mul, factors))
        return functools.reduce(m.op.Add, terms)

    def _atom(self, atom: Atom, shape: tuple[int, ...]) -> ir.Value:
        m = self.m
        if m.witness(dims.of(atom)):
            return self.one(dims.of(atom), shape)
        if (rest := m.rest_of_sum(atom)) is not None:
            return m.op.Sub(self.one(rest + dims.of(atom), shape), self.one(rest, shape))
        name = {"min": "Min", "max": "Max", "floordiv": "Div"}.get(atom.op)
        signed = name != "Div" and self.dtype == Type.INT64
        exact = signed or all(m.sizes.at_most(0, arg) for arg in atom.args)
        name = m.need(name if exact else None, f"no tensor at hand has the length {atom}")
        return m.emit(name, *(self.one(arg, shape) for arg in atom.args))[0]

    def _shape(self, value: ir.Value) -> ir.Value:
        return self.m.cast(shape_of(self.m, value), self.dtype)

    def _numbers(self, content: Array) -> ir.Value:
        self.m.require(self.dtype == Type.INT64 or content.min() >= 0, "a term is negative")
        return self.m.constant(content.astype(self.dtype.numpy()))
