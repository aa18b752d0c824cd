"""What a result may take for granted, because it checks that when it runs."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from fusions.analysis.sizes import LONGEST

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

    @classmethod
    def by_name(cls, model: ir.Model, longest_axis: int = LONGEST) -> "Assumptions":
        """Take all axes that share a name to be equal."""
        groups: dict[str, list[Axis]] = {}
        for axis, name in axis_names(model).items():
            groups.setdefault(name, []).append(axis)
        return cls(tuple(tuple(g) for g in groups.values() if len(g) > 1), longest_axis)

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
