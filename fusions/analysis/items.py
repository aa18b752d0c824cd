"""The elements of small integer tensors, which is how a graph computes with its own shapes."""

from collections.abc import Callable
from functools import partial, reduce

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Shape, Unknowable
from fusions.analysis.fact import Site, normalize, paired, register
from fusions.analysis.operators import RESHAPES
from fusions.analysis.shapes import slice_bounds
from fusions.graph import Type

ITEM_RULES: dict[str, Callable[[Site, int], Shape]] = {}
"""A rule gets the number of elements in the node's first output, and returns them."""

_rule = partial(register, ITEM_RULES)


@_rule("Shape")
def _shape(site: Site, count: int) -> Shape:
    return site.shape()[site.attribute("start") : site.attribute("end")]


@_rule("Size")
def _size(site: Site, count: int) -> Shape:
    return (dims.product(site.shape()),)


@_rule(*RESHAPES, "Identity", "Expand")
def _same(site: Site, count: int) -> Shape:
    items = site.items(0)
    return items * count if len(items) == 1 else items


@_rule("Compress")
def _all_kept(site: Site, count: int) -> Shape:
    if len(items := site.items(0)) != count:
        raise Unknowable
    return items


@_rule("Cast")
def _cast(site: Site, count: int) -> Shape:
    if site.attribute("to") == Type.BOOL:
        return tuple(1 - _equal(site, item, 0) for item in site.items(0))
    return site.items(0)


@_rule("ConstantOfShape")
def _fill(site: Site, count: int) -> Shape:
    return tuple(map(int, site.attribute("value").numpy().ravel())) * count


@_rule("Concat")
def _concat(site: Site, count: int) -> Shape:
    return tuple(item for index in site.present() for item in site.items(index))


@_rule("Gather")
def _gather(site: Site, count: int) -> Shape:
    indices = dims.static(site.items(1))
    if indices is None:
        raise Unknowable
    items = site.items(0)
    return tuple(items[normalize(index, len(items))] for index in indices)


@_rule("Slice")
def _slice(site: Site, count: int) -> Shape:
    span = slice_bounds(site).get(0)
    if span is None or not isinstance(span[0], int):
        raise Unknowable
    return site.items(0)[span[0] :: span[2]][:count]


@_rule("ReduceProd")
def _product(site: Site, count: int) -> Shape:
    if site.attribute("noop_with_empty_axes"):
        raise Unknowable
    return (dims.product(site.items(0)),)


def _less(site: Site, a: Dim, b: Dim) -> int:
    if site.sizes.at_most(a + 1, b):
        return 1
    if site.sizes.at_most(b, a):
        return 0
    site.sizes.gave_up = True
    raise Unknowable


def _equal(site: Site, a: Dim, b: Dim) -> int:
    if a == b:
        return 1
    if site.sizes.at_most(a + 1, b) or site.sizes.at_most(b + 1, a):
        return 0
    site.sizes.gave_up = True
    raise Unknowable


def _divide(site: Site, a: Dim, b: Dim) -> Dim:
    """Divide as ONNX does, rounding toward zero."""
    if (exact := dims.divide(a, b)) is not None:
        return exact
    if not isinstance(b, int) or b == 0:
        raise Unknowable
    sign = 1 if site.sizes.at_most(0, a) else 1 - 2 * _less(site, a, 1)
    return site.sizes.floordiv(a * sign, abs(b)) * (sign if b > 0 else -sign)


def _modulo(site: Site, a: Dim, b: Dim) -> Dim:
    if not isinstance(b, int) or b <= 0 or (site.attribute("fmod") and _less(site, a, 0)):
        raise Unknowable
    return a - site.sizes.floordiv(a, b) * b


_POINTWISE: dict[str, Callable[..., Dim]] = {
    "Add": lambda site, a, b: a + b,
    "Sub": lambda site, a, b: a - b,
    "Mul": lambda site, a, b: a * b,
    "Neg": lambda site, a: -a,
    "Div": _divide,
    "Mod": _modulo,
    "Abs": lambda site, a: site.sizes.maximum(a, -a),
    "Min": lambda site, *each: reduce(site.sizes.minimum, each),
    "Max": lambda site, *each: reduce(site.sizes.maximum, each),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda site, a, b: _less(site, b, a),
    "LessOrEqual": lambda site, a, b: 1 - _less(site, b, a),
    "GreaterOrEqual": lambda site, a, b: 1 - _less(site, a, b),
    "Not": lambda site, a: 1 - a,
    "And": lambda site, a, b: a and b,
    "Or": lambda site, a, b: a or b,
    "Where": lambda site, condition, a, b: a if condition else b,
}


@_rule(*_POINTWISE)
def _pointwise(site: Site, count: int) -> Shape:
    function = _POINTWISE[site.node.op_type]
    columns = [site.items(index) for index in site.present()]
    spread = (column * count if len(column) == 1 else column for column in columns)
    return tuple(function(site, *row) for row in paired(*spread))
