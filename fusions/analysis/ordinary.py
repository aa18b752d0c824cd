"""How large a size gets on ordinary inputs, which no run-time check may stop."""

import functools
from collections import Counter

from fusions.analysis import dims
from fusions.analysis.dims import Atom, Dim
from fusions.analysis.fact import Fact
from fusions.analysis.facts import Facts
from fusions.graph import FLOATS

PROMPT, CONTEXT = 512, 8192
"""Tokens: for what grows with the square of their number, and for what grows in proportion."""
_MOST_ELEMENTS = 2**30
"""No device holds a tensor of more."""


def image_side(facts: Facts) -> int:
    """Lower the side of an ordinary image until a device could run the model on one."""
    (_, sides), side = _roles(facts.inputs), facts.assumptions.image_side
    volumes = [dims.product(shape) for shape in facts.shapes] if sides else []
    volumes = [each for each in volumes if not any(a.is_inner for a in dims.leaves(each))]
    for volume in volumes:
        while (
            side > 1
            and dims.evaluate(
                volume, {atom: side if atom in sides else 1 for atom in dims.leaves(volume)}
            )
            > _MOST_ELEMENTS
        ):
            side = side * 7 // 8
    return side


def reaches(facts: Facts, size: Dim) -> int:
    """Evaluate a size at a batch of 1."""
    batches, sides = _roles(facts.inputs)
    tokens, side = dims.leaves(size) - batches - sides, facts.assumptions.image_side

    def at(length: int) -> int:
        # A length that the analysis lost in a model of images may count all pixels.
        unknown = side * side if sides and len(tokens) == 1 else side if sides else length
        lengths = {atom: unknown if atom.is_inner else length for atom in tokens}
        return dims.evaluate(size, lengths | dict.fromkeys(sides, side) | dict.fromkeys(batches, 1))

    degree = max(
        sum(not atom.leaves.isdisjoint(tokens) for atom in m) for m in dims.terms(size) or [()]
    )
    return at(CONTEXT if degree < 2 else PROMPT)


@functools.lru_cache(maxsize=1)
def _roles(inputs: tuple[Fact, ...]) -> tuple[set[Atom], set[Atom]]:
    """A side is one of several free axes of a float input, and no axis of another kind of input."""
    batches: set[Atom] = set()
    as_side, elsewhere = Counter[Atom](), Counter[Atom]()
    for fact in inputs:
        shape = fact.shape or ()
        first, *rest = [dims.as_atom(dim) for dim in shape] or [None]
        batches.update([first] if first and rest else [])
        free = [atom for atom in rest if atom is not None]
        is_image = len(shape) > 3 and len(free) > 1 and fact.dtype in FLOATS
        (as_side if is_image else elsewhere).update(free)
    return batches - elsewhere.keys() - as_side.keys(), as_side.keys() - elsewhere.keys()
