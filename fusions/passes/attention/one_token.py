"""A decoder spends its life on one token at a time, and for that the fastest kernels are right."""

from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Atom, Dim, Shape
from fusions.analysis.operators import GQA, MHA
from fusions.graph import Type, is_check, kind, result, subgraphs, uses
from fusions.passes.attention.reopening import has_idle_sink
from fusions.rewrite import Editor, Match, planner
from fusions.rewrite.branching import is_small
from fusions.rewrite.lengths import shape_of, sizes
from fusions.rewrite.reshaping import expand, reshape

_FIRST_OPSET = 12
"""From it on, the CPU finds the least and the greatest of 64-bit integers."""


class Step(NamedTuple):
    """The lengths of a decoder's run."""

    batch: Dim
    tokens: Dim
    past: Dim
    mask: ir.Value | None
    """The input that can hide keys."""


@planner(moves=True, gain="a faster form for one token")
def decode_branching(editor: Editor) -> None:
    """Gives a decoder a second form, for one token of one unpadded text, and an If that chooses
    in each run. That form needs no mask, and its GroupQueryAttention is right on every adapter.
    The two share their weights."""
    if (step := step_of(editor)) is not None:
        editor.branch(partial(_is_one_token, step=step), partial(_stand_ins, step=step))


def step_of(editor: Editor) -> Step | None:
    """Return None unless a second form would gain more than the If costs."""
    target, facts, main = editor.target, editor.facts, editor.facts.model.graph
    fewest = [each.costs.branching for each in target.devices]
    slow = [node for node in editor.nodes(MHA, GQA) if _is_slowed(editor, node)]
    if not fewest or not all(each and each <= len(slow) for each in fewest):
        return None
    if not editor.can_check or target.enable_int64 or editor.opset < _FIRST_OPSET:
        return None
    if any(is_check(node) or subgraphs(node) or not editor.may_touch(node) for node in main):
        return None
    if len({value.producer() and value for value in main.outputs} - {None}) < len(main.outputs):
        return None
    if any(_is_read_on_both_sides(editor, each) for each in main.initializers.values()):
        return None
    site = facts.site(slow[0])
    new = site and facts[site.operand("key") or site.operand("query")].shape
    old = site and facts[site.operand("past_key")].shape
    if not new or not old or not all(map(_may_be_one, new[:2])):
        return None
    integers = (value for value in main.inputs if facts[value].dtype == Type.INT64)
    masks = [v for v in integers if _spans_keys(facts[v].shape, new, old) and kind(slow[0]) == MHA]
    return Step(new[0], new[1], old[2], masks[0] if len(masks) == 1 else None)


def _is_slowed(editor: Editor, node: ir.Node) -> bool:
    """Recognize an attention on a cache that is, or will be, kept off the flash kernel."""
    site = editor.facts.site(node)
    if site is None or not site.has("past_key"):
        return False
    is_flash_wrong = any(each.hazard.kind == "flash" for each in editor.hazards(node))
    return bool(is_flash_wrong or result(node, 3) or has_idle_sink(site))


def _is_read_on_both_sides(editor: Editor, constant: ir.Value) -> bool:
    """The runtime keeps a weight that the branches share in one place only."""
    sides = {editor.placement.reads_on_device(*use) for use in uses(constant)}
    return len(sides) > 1 and not is_small(constant)


def _may_be_one(length: Dim) -> bool:
    atom = dims.as_atom(length)
    return length == 1 or (atom is not None and not atom.op and not atom.is_inner)


def _spans_keys(shape: Shape | None, new: Shape, old: Shape) -> bool:
    is_new = shape is None or len(shape) != 2 or shape[1] == new[1] or isinstance(shape[1], int)
    return not is_new and shape is not None and shape[0] == new[0] and shape[1] != old[2]


def _is_one_token(m: Match, step: Step) -> ir.Value:
    """Test that some numbers are all 1, in int64, which keeps the work on the CPU."""
    parts = [sizes(m, (1, step.batch, step.tokens))]
    if step.mask is not None:
        parts.append(m.op.Reshape(step.mask, [-1]))
        if (spare := m.shape(step.mask)[1] - step.past - step.tokens) != 0:
            parts.append(sizes(m, [spare + 1]))
    # The runtime would upload an input that only the branches read, and then read it back.
    for value in m.graph.inputs:
        if m.dtype(value) == Type.INT64 and _fixed(m.fact(value).shape, step) == (1, 1):
            parts.append(shape_of(m, value))
    numbers = m.op.Concat(*parts, axis=0)
    return m.op.Equal(m.op.ReduceMin(numbers, keepdims=0), m.op.ReduceMax(numbers, keepdims=0))


def _stand_ins(m: Match, step: Step) -> dict[ir.Value, ir.Value]:
    found = {}
    for value in (each for each in m.graph.inputs if uses(each)):
        shape = m.fact(value).shape
        fixed = (1, step.past + 1) if value is step.mask else _fixed(shape, step)
        if shape is None or fixed is None or fixed == shape:
            continue
        for reader, _ in list(uses(value)):
            if reader.graph is not None and reader.op_type == "Shape" and not reader.attributes:
                found[reader.outputs[0]] = sizes(m, fixed)
        if value is step.mask:
            found[value] = expand(m, m.constant(np.ones((1, 1), np.int64)), fixed)
        elif len(shape) != 4:  # A cache must stay the very buffer that the caller bound.
            found[value] = reshape(m, value, fixed)
    return found


def _fixed(shape: Shape | None, step: Step) -> Shape | None:
    ones = {atom for length in (step.batch, step.tokens) for atom in dims.atoms(length)}
    return shape and tuple(_with_ones(length, ones) for length in shape)


def _with_ones(length: Dim, ones: set[Atom]) -> Dim:
    return sum(
        dims.product([coefficient, *(dims.of(atom) for atom in monomial if atom not in ones)])
        for monomial, coefficient in dims.terms(length).items()
    )
