"""Sizes on their way through small matrices or through floats, as exporters send them."""

import math
from fractions import Fraction

import numpy as np

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Unknowable
from fusions.analysis.fact import MAX_ITEMS, Detour, Fact, Site
from fusions.analysis.operators import RESHAPES
from fusions.analysis.shapes import slice_bounds
from fusions.graph import Array, Type, scalar

STARTS = frozenset({"Cast", "Reshape", "OneHot"})
_INTEGERS, _FLOATS = (Type.INT32, Type.INT64), (Type.FLOAT, Type.DOUBLE)


def followed(site: Site, fact: Fact) -> Fact:
    """Add what is known of the elements of a node's first output."""
    shape = dims.static(fact.shape)
    if shape is None or math.prod(shape) > MAX_ITEMS or fact.dtype not in (*_INTEGERS, *_FLOATS):
        return fact
    try:
        detour = _step(site)
        if fact.dtype in _FLOATS:
            return fact._replace(detour=detour)
        whole = detour.whole(site.sizes) if detour.spelt_as_floats else detour.numerators
    except Unknowable:
        return fact
    if len(whole) != math.prod(shape) or dims.static(whole) is not None:
        return fact
    if site.node.op_type == "Cast" and not detour.spelt_as_floats:
        return fact
    return fact._replace(items=whole) if len(shape) < 2 else fact._replace(detour=Detour(whole))


def _step(site: Site) -> Detour:
    name = site.node.op_type
    if name == "OneHot":
        (index,), (depth,), (off, on) = (site.items(at) for at in range(3))
        places = range(dims.number(depth))
        return Detour(tuple(on if at == dims.number(index) % len(places) else off for at in places))
    given = _content(site)
    if name in RESHAPES:
        return given
    if name == "Cast":
        becomes_float = site.attribute("to") in _FLOATS and not given.spelt_as_floats
        return given._replace(spelt_as_floats=given.numerators) if becomes_float else given
    if name in ("Transpose", "Slice"):
        return given._replace(numerators=tuple(_moved(site, given).flat))
    if not given.spelt_as_floats:
        raise Unknowable
    found = _rounded(site, given) if name in ("Floor", "Ceil") else _computed(site, given)
    return found._replace(spelt_as_floats=(*given.spelt_as_floats, *found.numerators))


def _content(site: Site) -> Detour:
    fact = site.fact(0)
    if fact is not None and fact.detour is not None:
        return fact.detour
    if dims.static(items := site.items(0)) is not None:
        raise Unknowable  # It will be folded.
    return Detour(items)


def _moved(site: Site, given: Detour) -> Array:
    grid = np.array(given.numerators, object).reshape(dims.static(site.shape()) or ())
    if site.node.op_type == "Transpose":
        return grid.transpose(site.attribute("perm"))
    for axis, span in slice_bounds(site).items():
        if (numbers := dims.static(span)) is None:
            raise Unknowable
        first, length, step = numbers
        grid = grid.take(first + step * np.arange(length), axis)
    return grid


def _rounded(site: Site, given: Detour) -> Detour:
    more = given.denominator - 1 if site.node.op_type == "Ceil" else 0
    return Detour(tuple(site.sizes.floordiv(n + more, given.denominator) for n in given.numerators))


def _computed(site: Site, given: Detour) -> Detour:
    """Only a last division may round, since that changes no whole part."""
    name, number = site.node.op_type, scalar(site.node.inputs[-1])
    if number is None or not 0 < number < 2**16 or given.denominator.bit_count() > 1:
        raise Unknowable
    top, bottom = Fraction(number).as_integer_ratio()
    if bottom > 256 or name not in ("Add", "Sub", "Mul", "Div") or (name == "Div" and bottom > 1):
        raise Unknowable
    if name == "Div":
        return Detour(given.numerators, given.denominator * top)

    def numerator(old: Dim) -> Dim:
        shift = top * given.denominator * (1 if name == "Add" else -1)
        return old * top if name == "Mul" else old * bottom + shift

    return Detour(tuple(map(numerator, given.numerators)), given.denominator * bottom)
