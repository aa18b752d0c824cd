"""Which axes of one name are worth taking for equal: those that some operator brings together.

Axes that never meet gain nothing from it, and the check would only stop runs that are fine.
"""

import dataclasses
import functools
from collections import Counter, defaultdict

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.assumptions import Assumptions, Axis
from fusions.analysis.dims import Atom
from fusions.analysis.fact import Fact
from fusions.analysis.facts import Facts
from fusions.graph import attribute, operands, subgraphs, walk

Origins = dict[Atom, tuple[Axis, ...]]
"""For each named length in a value's facts, the input axes that it came from."""


def of_axes_that_meet(facts: Facts) -> Assumptions:
    """Split the groups of `facts.assumptions` into the parts that meet."""
    assumed = facts.assumptions
    leaders = {axis: axis for axis in assumed.leaders()}

    def leader(axis: Axis) -> Axis:
        while leaders[axis] != axis:
            axis = leaders[axis]
        return axis

    origins: dict[ir.Value, Origins] = defaultdict(dict)
    for value in facts.model.graph.inputs if leaders else ():
        for index, dim in enumerate(facts[value].shape or ()):
            if (axis := (value.name or "", index)) in leaders and (atom := dims.as_atom(dim)):
                origins[value][atom] = (*origins[value].get(atom, ()), axis)
    counts = functools.cache(_counts)
    for node in walk(facts.model.graph) if leaders else ():
        sources = [*operands(node), *(value for each in subgraphs(node) for value in each.outputs)]
        carrying = [value for value in dict.fromkeys(sources) if value in origins]
        merged = origins[carrying[0]] if len(carrying) == 1 else {}
        for value in carrying if len(carrying) > 1 else ():
            for atom, axes in origins[value].items():
                if atom not in merged:
                    merged[atom] = axes
                elif _ties(node, atom, [counts(facts[each]) for each in carrying], facts):
                    for axis in (*axes, *merged[atom]):
                        leaders[leader(axis)] = leader(merged[atom][0])
                else:
                    merged[atom] = tuple({leader(a): None for a in (*merged[atom], *axes)})
        for value in node.outputs if merged else ():
            kept = counts(facts[value])
            origins[value] = {atom: axes for atom, axes in merged.items() if atom in kept}
    summed = {axis for total, terms in assumed.sums for axis in (total, *terms)}
    for first, *rest in (group for group in assumed.same_lengths if group[0] in summed):
        for axis in rest:
            leaders[leader(axis)] = leader(first)
    parts = defaultdict(list)
    for axis in leaders:
        parts[leader(axis)].append(axis)
    groups = tuple(tuple(part) for part in parts.values() if len(part) > 1)
    return dataclasses.replace(assumed, same_lengths=groups)


def _counts(fact: Fact) -> Counter[Atom]:
    """Count the axes and items in which each length has a part."""
    return Counter(
        a for dim in (*(fact.shape or ()), *(fact.items or ())) for a in dims.leaves(dim)
    )


def _ties(node: ir.Node, atom: Atom, operands: list[Counter[Atom]], facts: Facts) -> bool:
    """Tell a broadcast and the like from an operator that sets two lengths side by side."""
    result = facts[node.outputs[0]] if node.outputs else Fact()
    if result.items is not None:
        return False
    if node.op_type == "Concat" and result.shape:
        joined = attribute(node, "axis", 0) % len(result.shape)
        others = (dim for axis, dim in enumerate(result.shape) if axis != joined)
        return any(atom in dims.leaves(dim) for dim in others)
    return _counts(result)[atom] < sum(each[atom] for each in operands)
