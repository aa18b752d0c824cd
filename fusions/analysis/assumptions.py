"""What a result may take for granted, because it checks that when it runs."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from fusions import conventions
from fusions.analysis.operators import GQA, SELECTIONS
from fusions.analysis.sizes import LONGEST
from fusions.graph import holders, is_check, kind, uses

Axis = tuple[str, int]
"""The name of an input, and one of its axes."""

_PLACEHOLDERS = frozenset(
    {"", "?", "*", "_", "-1", "none", "null", "nil", "any", "unk", "unknown", "dyn", "dynamic"}
)


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """The analysis builds on these, the checks enforce them, and made-up inputs keep to them."""

    same_lengths: tuple[tuple[Axis, ...], ...] = ()
    """Groups of axes that share a name, and are taken to have one length."""
    longest_axis: int = LONGEST
    """What integer arithmetic on sizes and positions may count on."""

    sums: tuple[tuple[Axis, tuple[Axis, ...]], ...] = ()
    """Each axis that is named as a sum, such as `past + new`, with the axes that it adds up."""
    narrowable: frozenset[Axis] = frozenset()
    """The axes that may be taken to be neither empty nor huge, where a proof lacks only that."""
    image_side: int = 2048
    """Of an ordinary image. No check may stop one."""

    @classmethod
    def by_name(cls, model: ir.Model) -> "Assumptions":
        """Take all axes that share a name to be equal, and a sum of names to be their sum."""
        groups: dict[str, list[Axis]] = {}
        for axis, name in axis_names(model).items():
            groups.setdefault(name, []).append(axis)
        sums = []
        for name, axes in groups.items():
            terms = [term.strip() for term in name.split("+")]
            if terms[1:] and all(term in groups for term in terms):
                sums += [(axis, tuple(groups[term][0] for term in terms)) for axis in axes[:1]]
        if sums and holders(model.graph):
            sums = []  # A branch is fed dummies for the inputs that it does not read.
        same_lengths = tuple(tuple(group) for group in groups.values() if len(group) > 1)
        return cls(same_lengths, sums=tuple(sums))

    def with_mask_over_cache(self, model: ir.Model) -> "Assumptions":
        """Take the mask to span the cache and the new tokens, whatever its axis is called."""
        if (found := mask_over_cache(model)) is None:
            return self
        total, *terms = (self.leaders().get(axis, axis) for axis in found)
        others = (each for each in self.sums if each[0] != total)
        is_new = total not in terms
        return dataclasses.replace(self, sums=(*others, (total, tuple(terms)))) if is_new else self

    def leaders(self) -> Mapping[Axis, Axis]:
        """Return, for each axis in a group, the first of that group."""
        return {axis: group[0] for group in self.same_lengths for axis in group}

    def symbols(self, model: ir.Model) -> Mapping[Axis, tuple[Axis, str]]:
        """Return, for each named axis, its leader and what messages call its length."""
        leaders, names, seen = self.leaders(), axis_names(model), Counter[str]()
        spelling = {}
        for leader in dict.fromkeys(leaders.get(axis, axis) for axis in names):
            spelling[leader] = names[leader] + "'" * seen[names[leader]]
            seen[names[leader]] += 1
        return {axis: (first := leaders.get(axis, axis), spelling[first]) for axis in names}


def mask_over_cache(model: ir.Model) -> tuple[Axis, Axis, Axis] | None:
    """Return the axes of all keys, of the cached ones and of the new ones, in a model that is
    assumed to be unpadded. Its lengths are read from the mask, so its cache may have more room."""
    if not conventions.is_unpadded(model) or holders(model.graph):
        return None
    mask, pasts = conventions.tokens(model, conventions.MASK), conventions.pasts(model)
    new = (conventions.tokens(model, name) for name in (conventions.IDS, conventions.POSITIONS))
    if mask is None or not pasts or (ids := next(filter(None, new), None)) is None:
        return None
    return (mask.name or "", 1), (pasts[0].name or "", 2), (ids.name or "", 1)


def takes_cache_in_place(model: ir.Model) -> bool:
    """Return whether one buffer with room to spare can serve as both past and present."""
    readers = (node for past in conventions.pasts(model) for node, _ in uses(past))
    return bool(mask_over_cache(model)) and all(is_check(n) or kind(n) == GQA for n in readers)


def dim_name(dim: int | ir.SymbolicDim) -> str | None:
    """Return a dimension's name. What exporters write for "any length" is no name."""
    name = None if isinstance(dim, int) else dim.value
    return None if name is None or name.strip().lower() in _PLACEHOLDERS else name


def axis_names(model: ir.Model) -> dict[Axis, str]:
    return {
        (value.name or "", axis): name
        for value in model.graph.inputs
        if isinstance(value.type, ir.TensorType)
        for axis, dim in enumerate(value.shape or ())
        if (name := dim_name(dim))
    }


def never_empty(model: ir.Model) -> frozenset[Axis]:
    """Return the axes that ordinary inputs do not leave empty: all but those of a cache."""
    if holders(model.graph):
        return frozenset()
    names, inputs = axis_names(model), model.graph.inputs
    axes = [((v.name or "", at), v) for v in inputs for at in range(len(v.shape or ()))]
    growing = {axis for axis, v in axes if axis[1] and len(v.shape or ()) > 2 and _is_extended(v)}
    spared = {names[axis] for axis in growing if axis in names}
    return frozenset(a for a, _ in axes if a not in growing and names.get(a) not in spared)


def _is_extended(value: ir.Value, depth: int = 3) -> bool:
    return any(
        node.op_type == "Concat"
        or (node.op_type.endswith("Attention") and index > 2)
        or (
            depth > 0
            and node.op_type in (*SELECTIONS, "Cast")
            and not index
            and any(_is_extended(each, depth - 1) for each in node.outputs)
        )
        for node, index in uses(value)
    )
