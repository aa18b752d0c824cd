"""The facts of a whole model, inferred node by node and kept current through rewrites."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims, standard
from fusions.analysis.dims import Dim, Shape
from fusions.analysis.fact import MAX_ITEMS, UNKNOWN, Fact, Site, Unknowable
from fusions.analysis.items import ITEM_RULES
from fusions.analysis.schemas import Signature, signature_of
from fusions.analysis.shapes import SHAPE_RULES
from fusions.analysis.sizes import Sizes
from fusions.graph import INTEGERS, Type, constant, kind, subgraphs
from fusions.weights import Tensor
from fusions.weights import dims as tensor_dims

_COUNTABLE = INTEGERS | {Type.BOOL}
_ANONYMOUS = (None, "", "?", "-1", "None")
# A malformed node must leave its outputs unknown, whichever way it trips a rule.
_MALFORMED = (Unknowable, ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError)


class Facts:
    """Maps each value to its `Fact`.

    Only the declarations of inputs are trusted. Exporters write wrong shapes on other values.
    """

    def __init__(self, model: ir.Model, earlier: "Facts | None" = None) -> None:
        """`earlier` is an analysis from before some rewrites, whose bounds on inputs still hold."""
        self.model = model
        self._facts: dict[ir.Value, Fact] = {}
        self._sizes = {model.graph: Sizes()}
        self._shapes_seen: set[Shape] = set()
        self._analyse(model.graph, earlier)

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return UNKNOWN
        fact = self._facts.get(value)
        if fact is None:
            tensor = constant(value)
            fact = self._facts[value] = _declared(value) if tensor is None else of_tensor(tensor)
        return fact

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._facts[value] = fact

    def sizes(self, graph: ir.Graph | None) -> Sizes:
        return self._sizes[self.model.graph if graph is None else graph]

    def site(self, node: ir.Node, graph: ir.Graph | None = None) -> Site | None:
        """Return the node as inference sees it, or None if its operator is unknown."""
        signature = signature_of(node, self.model)
        if signature is None:
            return None
        facts = [None if value is None else self[value] for value in node.inputs]
        return Site(node, facts, signature, self.sizes(node.graph if graph is None else graph))

    def infer(self, node: ir.Node, graph: ir.Graph | None = None) -> list[Fact]:
        """Work out the facts of a node's outputs from those of its inputs."""
        site = self.site(node, graph)
        if site is None:
            return [_declared(value) for value in node.outputs]
        inferred = self._control_flow(site) if subgraphs(node) else self._operator(site)
        return [
            _declared(value) if fact.dtype is None and fact.container is None else fact
            for value, fact in zip(node.outputs, inferred)
        ]

    def fits(self, dim: Dim, dtype: Type, sizes: Sizes) -> bool:
        """Return whether a size, or a formula of sizes, is within an integer type's range."""
        if dtype == Type.BOOL:
            return dim in (0, 1)
        limits, (low, high) = np.iinfo(dtype.numpy()), sizes.bounds(dim)
        if limits.min <= low and high <= limits.max:
            return True
        if isinstance(dim, int):
            return False
        if dtype == Type.INT64 and max(map(abs, dim.terms.values())) < 2**31:
            return True
        # What divides some tensor's element count is no larger than a tensor can be.
        volumes = map(dims.product, self._shapes_seen)
        dim -= min(0, dim.terms.get((), 0))
        wide = dtype.bitwidth >= 32 and low >= limits.min
        if wide and any(dims.divide(volume, dim) for volume in volumes):
            return True
        sizes.learned_late |= wide and sizes.learning  # A later tensor may yet show that it fits.
        return False

    def _analyse(self, graph: ir.Graph, earlier: "Facts | None" = None) -> None:
        sizes = self._sizes[graph]
        sizes.learning = True
        for value in graph.inputs:
            self[value] = self._input(value, trusted=graph is self.model.graph)
            self._shapes_seen.add(self[value].shape or ())
            if earlier is not None:
                for new, old in zip(self[value].shape or (), earlier[value].shape or ()):
                    sizes.learn(new, *earlier.sizes(None).bounds(old))
        for _ in range(3):
            sizes.gave_up = sizes.learned_late = False
            for node in graph:
                for inner in subgraphs(node):
                    self._sizes[inner] = Sizes(sizes)
                    self._analyse(inner)
                for value, fact in zip(node.outputs, self.infer(node)):
                    self._facts[value] = fact
                    self._shapes_seen.add(fact.shape or ())
            if not sizes.learned_late:
                break
        sizes.learning = False

    def _input(self, value: ir.Value, *, trusted: bool) -> Fact:
        """Take an input at its word. A loop may change its variables' lengths, so not those."""
        fact, sizes = _declared(value), self.sizes(None)
        if fact.dtype is None or value.shape is None:
            return fact
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if trusted and isinstance(dim, int) and dim >= 0:
                shape.append(dim)
            elif trusted and not isinstance(dim, int) and dim.value not in _ANONYMOUS:
                shape.append(sizes.unknown(dim.value, str(dim.value)))
            else:
                shape.append(sizes.unknown((value, axis)))
        return Fact(fact.dtype, tuple(shape))

    def _control_flow(self, site: Site) -> list[Fact]:
        outputs = [[self[value] for value in inner.outputs] for inner in subgraphs(site.node)]
        if kind(site.node) == "If" and len(outputs) == 2:
            return [_either(site, index, *pair) for index, pair in enumerate(zip(*outputs))]
        if kind(site.node) in ("Loop", "Scan"):
            return [Fact(fact.dtype) for fact in outputs[0][-len(site.node.outputs) :]]
        return [UNKNOWN] * len(site.node.outputs)

    def _operator(self, site: Site) -> list[Fact]:
        name, count = kind(site.node), len(site.node.outputs)
        dtypes = [_output_type(site, site.signature, index) for index in range(count)]
        try:
            shapes = SHAPE_RULES[name](site) if name in SHAPE_RULES and dtypes[0] else None
        except _MALFORMED:
            shapes = None
        if shapes is None:
            found = standard.infer(site)
            if name in SHAPE_RULES and name not in _LEFT_TO_THE_STANDARD:
                found = [fact._replace(shape=None) for fact in found]
            found = [f if f != UNKNOWN else Fact(dtype) for f, dtype in zip(found, dtypes)]
        else:
            listed = shapes if isinstance(shapes, list) else [shapes]
            found = [Fact(*pair) for pair in zip(dtypes, listed + [None] * count)]
        if count and name in ITEM_RULES:
            found[0] = self._with_items(site, found[0])
        return found

    def _with_items(self, site: Site, fact: Fact) -> Fact:
        if fact.dtype not in _COUNTABLE or fact.shape is None or len(fact.shape) > 1:
            return fact
        count = fact.shape[0] if fact.shape else 1
        if not isinstance(count, int) or count > MAX_ITEMS:
            return fact
        try:
            items = ITEM_RULES[site.node.op_type](site, count)
        except _MALFORMED:
            return fact
        if len(items) != count:
            return fact
        if site.node.op_type in _MAY_OVERFLOW:
            assert fact.dtype is not None
            if not all(self.fits(item, fact.dtype, site.sizes) for item in items):
                return fact
        return Fact(fact.dtype, fact.shape, items)


_MAY_OVERFLOW = frozenset({"Cast", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "ReduceProd"})
_LEFT_TO_THE_STANDARD = frozenset(
    {"MaxPool", "AveragePool", "LpPool", "Resize", "Upsample", "Split", "Pad", "Tile", "Slice"}
)


def of_tensor(tensor: Tensor) -> Fact:
    shape = tensor_dims(tensor)
    if tensor.dtype in _COUNTABLE and len(shape) <= 1 and tensor.size <= MAX_ITEMS:
        return Fact(tensor.dtype, shape, tuple(map(int, tensor.numpy().ravel().tolist())))
    return Fact(tensor.dtype, shape)


def _declared(value: ir.Value) -> Fact:
    if value.type is None:
        return UNKNOWN
    if isinstance(value.type, ir.TensorType):
        return Fact(value.type.dtype)
    return standard.container(ir.serde.serialize_type(value.type))


def _either(site: Site, output: int, a: Fact, b: Fact) -> Fact:
    if a == b:
        return a
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(a.dtype or b.dtype)
    pairs = enumerate(zip(a.shape, b.shape))
    return Fact(
        a.dtype, tuple(x if x == y else site.unknown(axis, output) for axis, (x, y) in pairs)
    )


def _output_type(site: Site, signature: Signature, index: int) -> Type | None:
    """Return the element type that the signature, or an attribute, fixes for an output."""
    if site.node.op_type == "Cast":
        to = site.attribute("to")
        return Type(to) if isinstance(to, int) else None
    if site.node.op_type == "ConstantOfShape":
        fill = site.attribute("value")
        return Type.FLOAT if fill is None else fill.dtype
    formal = signature.output(index)[1]
    for position, fact in enumerate(site.facts):
        if fact is not None and fact.dtype is not None and signature.input(position)[1] == formal:
            return fact.dtype
    only, *others = signature.admits(formal)
    return None if others else Type.__members__.get(only.upper())
