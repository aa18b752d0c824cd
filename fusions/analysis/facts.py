"""The facts of a whole model, inferred node by node and kept current through rewrites."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.analysis import detours, dims, standard
from fusions.analysis.assumptions import Assumptions, Axis
from fusions.analysis.dims import Atom, Dim, Shape, Unknowable
from fusions.analysis.fact import MAX_ITEMS, UNKNOWN, Fact, Site
from fusions.analysis.items import ITEM_RULES
from fusions.analysis.schemas import Signature, signature_of
from fusions.analysis.shapes import SHAPE_RULES
from fusions.analysis.sizes import LONGEST, Sizes
from fusions.graph import INTEGERS, Type, attribute, constant, kind, subgraphs
from fusions.weights import Tensor
from fusions.weights import dims as tensor_dims

_COUNTABLE = INTEGERS | {Type.BOOL}
_MAY_OVERFLOW = frozenset({"Cast", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "ReduceProd"})
_ELEMENT_TYPES = {each.value: each for each in Type if each != Type.UNDEFINED}
_SWEEPS = 3


class Facts(dict[ir.Value | None, Fact]):
    """Maps each value to its `Fact`.

    Only the declarations of inputs are trusted. Exporters write wrong shapes on other values.
    """

    def __init__(
        self,
        model: ir.Model,
        assumptions: Assumptions | None = None,
        earlier: "Facts | None" = None,
    ) -> None:
        """`earlier` is an analysis from before some rewrites, whose bounds on inputs still hold."""
        super().__init__({None: UNKNOWN})
        self.model, self.assumptions = model, assumptions or Assumptions()
        self._shared: dict[Fact, Fact] = {}
        self._inferred: dict[tuple[object, ...], list[Fact]] = {}
        self._sizes = {model.graph: Sizes()}
        self._shapes_seen: set[Shape] = set()
        self._axes: dict[Atom, Axis] = {}
        self._analyse_inputs(earlier)
        self.inputs = tuple(dict.fromkeys(self[value] for value in model.graph.inputs))
        """The different facts that the model's inputs have."""
        self._analyse(model.graph)
        self.narrowed: dict[Axis, tuple[int, int]] = dict(earlier.narrowed) if earlier else {}
        """The bounds that have been assumed for axes of the inputs."""
        for atom, (low, high) in self.sizes(None).narrowed.items():
            least, most = self.narrowed.get(self._axes[atom], (low, high))
            self.narrowed[self._axes[atom]] = max(low, least), min(high, most)

    @property
    def shapes(self) -> set[Shape]:
        """The shapes of all tensors that the model has had."""
        return self._shapes_seen

    def __missing__(self, value: ir.Value) -> Fact:
        tensor = constant(value)
        self.refine(value, _declared(value) if tensor is None else of_tensor(tensor))
        return self[value]

    def refine(self, value: ir.Value, fact: Fact) -> bool:
        """Add to what is known about a value. Return whether that is more than before."""
        known = self.get(value)
        if known is not None:
            fact = known.joined(fact)
        fact = self[value] = self._shared.setdefault(fact, fact)
        return fact is not known

    def forget(self, values: Sequence[ir.Value]) -> None:
        """Drop values that are not, or are no longer, in the model."""
        for value in values:
            self.pop(value, None)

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
        inferred = self._control_flow(site) if subgraphs(node) else self._remembered(site)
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
        lengths = {length for shape in self._shapes_seen for length in shape} if wide else ()
        if any(sizes.at_most(dim, length, effort=0) for length in lengths):
            return True
        sizes.gave_up = True
        sizes.learned_late |= wide and sizes.learning  # A later tensor may yet show that it fits.
        return False

    def _analyse_inputs(self, earlier: "Facts | None") -> None:
        sizes, symbols = self.sizes(None), self.assumptions.symbols(self.model)
        sizes.learning, sums = True, dict(self.assumptions.sums)
        declared = {value.name: value.shape or () for value in self.model.graph.inputs}

        def length(axis: Axis) -> Dim:
            if isinstance(stated := declared[axis[0]][axis[1]], int) and stated >= 0:
                return stated
            leader, name = symbols.get(axis, (axis, ""))
            if leader in sums:
                return sum(map(length, sums[leader]))
            (atom,) = dims.atoms(found := sizes.unknown(leader, name, is_inner=False))
            self._axes[atom] = leader
            sizes.narrowable.update([atom] if leader in self.assumptions.narrowable else [])
            return found

        for value in self.model.graph.inputs:
            fact = _declared(value)
            if fact.dtype is not None and value.shape is not None:
                shape = tuple(length((value.name or "", at)) for at in range(len(value.shape)))
                fact = Fact(fact.dtype, shape)
                self._shapes_seen.add(shape)
                if any(isinstance(each, int) and each > 1 for each in shape):
                    for each in shape:
                        sizes.learn(each, high=LONGEST // 2)  # So a cache has room for a token.
            self.refine(value, fact)
            for new, old in zip(fact.shape or (), (earlier and earlier[value].shape) or ()):
                assert earlier is not None
                sizes.learn(new, *earlier.sizes(None).bounds(old))

    def _analyse(self, graph: ir.Graph) -> None:
        sizes = self._sizes[graph]
        sizes.learning = True
        for _ in range(_SWEEPS):
            sizes.gave_up = sizes.learned_late = False
            for node in graph:
                for inner in subgraphs(node):
                    self._sizes[inner] = Sizes(sizes)
                    self._analyse_variables(inner)
                    self._analyse(inner)
                for value, fact in zip(node.outputs, self.infer(node)):
                    self[value] = self._shared.setdefault(fact, fact)
            if not sizes.learned_late:
                break
        sizes.learning = False

    def _analyse_variables(self, body: ir.Graph) -> None:
        """A loop may change its variables' lengths, so only their ranks are taken as declared."""
        for value in body.inputs:
            fact = _declared(value)
            if fact.dtype is not None and value.shape is not None:
                lengths = (self.sizes(None).unknown((value, i)) for i in range(len(value.shape)))
                fact = Fact(fact.dtype, tuple(lengths))
            self.refine(value, fact)

    def _control_flow(self, site: Site) -> list[Fact]:
        node, count = site.node, len(site.node.outputs)
        outputs = [[self[value] for value in inner.outputs] for inner in subgraphs(node)]
        if kind(node) == "If" and [len(each) for each in outputs] == [count, count]:
            if (branch := taken_branch(node, self)) is not None:
                return [self[value] for value in branch.outputs]
            return [_either(site, index, *pair) for index, pair in enumerate(zip(*outputs))]
        if kind(node) in ("Loop", "Scan") and len(outputs[0]) >= count:
            return [Fact(fact.dtype) for fact in outputs[0][-count:]]
        return [UNKNOWN] * count

    def _remembered(self, site: Site) -> list[Fact]:
        """The layers of a model ask the same questions, so exact answers are kept."""
        node, sizes = site.node, site.sizes
        if node.op_type in _READS_CONSTANTS or kind(node) not in SHAPE_RULES or _is_on_detour(site):
            return self._operator(site)
        settings = [(name, each.value) for name, each in node.attributes.data.items()]
        key = (site.signature, sizes, len(node.outputs), *map(id, site.facts), *settings)
        if (found := self._inferred.get(key)) is None:
            gave_up, sizes.gave_up = sizes.gave_up, False
            lessons, found = sizes.lessons, self._operator(site)
            sizes.learned_late |= gave_up and sizes.lessons > lessons
            if not sizes.gave_up:
                self._inferred[key] = found
            sizes.gave_up |= gave_up
        return found

    def _operator(self, site: Site) -> list[Fact]:
        name, count = kind(site.node), len(site.node.outputs)
        dtypes = [_output_type(site, site.signature, index) for index in range(count)]
        if name not in SHAPE_RULES:
            found = [f if f != UNKNOWN else Fact(t) for f, t in zip(standard.infer(site), dtypes)]
        elif dtypes[0] is None:
            found = [fact._replace(shape=None) for fact in standard.infer(site)]
        else:
            found = [Fact(*pair) for pair in zip(dtypes, _shapes(site))]
        if count and name in ITEM_RULES:
            found[0] = self._with_items(site, found[0])
        if count and found[0].items is None and (name in detours.STARTS or _is_on_detour(site)):
            found[0] = detours.followed(site, found[0])
        self._shapes_seen.update(fact.shape or () for fact in found)
        return found

    def _with_items(self, site: Site, fact: Fact) -> Fact:
        if fact.dtype not in _COUNTABLE or fact.shape is None or len(fact.shape) > 1:
            return fact
        count = fact.shape[0] if fact.shape else 1
        if not isinstance(count, int) or count > MAX_ITEMS:
            return fact
        try:
            items = ITEM_RULES[site.node.op_type](site, count)
            if len(items) != count or any(map(dims.is_unwieldy, items)):
                return fact
            assert fact.dtype is not None
            if site.node.op_type in _MAY_OVERFLOW and not all(
                self.fits(item, fact.dtype, site.sizes) for item in items
            ):
                return fact
        except Unknowable:
            return fact
        return Fact(fact.dtype, fact.shape, items)


_READS_CONSTANTS = frozenset({"Resize", "Upsample", "Compress", "Range"})
"""Their rules look at a constant that no fact describes."""


def _is_on_detour(site: Site) -> bool:
    return any(fact and fact.detour for fact in site.facts)


def taken_branch(node: ir.Node, facts: Facts) -> ir.Graph | None:
    """Return the branch that an If always takes."""
    condition = facts[node.inputs[0]].items
    if condition not in ((0,), (1,)):
        return None
    branch: ir.Graph | None = attribute(node, "then_branch" if condition == (1,) else "else_branch")
    return branch


def of_tensor(tensor: Tensor) -> Fact:
    shape = tensor_dims(tensor)
    if tensor.dtype in _COUNTABLE and len(shape) <= 1 and sum(shape) <= MAX_ITEMS:
        return Fact(tensor.dtype, shape, tuple(map(int, tensor.numpy().ravel().tolist())))
    return Fact(tensor.dtype, shape)


def _shapes(site: Site) -> list[Shape | None]:
    try:
        found = SHAPE_RULES[kind(site.node)](site)
    except Unknowable:
        found = []
    shapes = [
        shape and site.named([None if dims.is_unwieldy(dim) else dim for dim in shape], index)
        for index, shape in enumerate(found if isinstance(found, list) else [found])
    ]
    return shapes + [None] * len(site.node.outputs)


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
    return Fact(
        a.dtype, site.named([x if x == y else None for x, y in zip(a.shape, b.shape)], output)
    )


def _output_type(site: Site, signature: Signature, index: int) -> Type | None:
    """Return the element type that the signature, or an attribute, fixes for an output."""
    if site.node.op_type == "Cast":
        return _ELEMENT_TYPES.get(site.attribute("to"))
    if site.node.op_type == "ConstantOfShape":
        fill = site.attribute("value")
        return Type.FLOAT if fill is None else fill.dtype
    formal = signature.output(index)[1]
    if formal == "QK":  # Attention's scores, whose type the runtime cannot infer.
        formal = "T"
    for position, fact in enumerate(site.facts):
        if fact is not None and fact.dtype is not None and signature.input(position)[1] == formal:
            return fact.dtype
    only, *others = signature.admits(formal)
    return None if others else Type.__members__.get(only.upper())
