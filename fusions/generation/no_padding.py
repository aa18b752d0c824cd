"""`--assume no-padding`: masks are all ones, and positions count on from the cache."""

from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir

from fusions import conventions
from fusions.errors import OptionError, unknown
from fusions.graph import Type, is_check, uses
from fusions.rewrite import Match, checks
from fusions.rewrite.edit import install
from fusions.rewrite.lengths import host_type, shape_of
from fusions.rewrite.stops import builder, finish, stop_unless_equal
from fusions.rewrite.workspace import Workspace

_LIFTS = "the result was made with --assume no-padding"
_FIRST_OPSET = 11

Content = Callable[[Match, ir.Value], ir.Value]
"""Builds what an input is assumed to hold, in a shape that broadcasts to the input's."""


def is_wanted(assumptions: str | Collection[str]) -> bool:
    given = [assumptions] if isinstance(assumptions, str) else assumptions
    for name in (each for each in given if each != conventions.NO_PADDING):
        raise unknown("assumption", name, [conventions.NO_PADDING])
    return bool(given)


def concerns(model: ir.Model) -> bool:
    return any(_assumed(model)) or bool(conventions.pasts(model))


def declare(model: ir.Model) -> None:
    if not concerns(model):
        raise OptionError("--assume no-padding needs an attention_mask, position_ids or a cache")
    if model.opset_imports.get("", 0) < _FIRST_OPSET:
        raise OptionError(f"--assume no-padding needs opset {_FIRST_OPSET} or later")
    model.metadata_props[conventions.ASSUMES] = conventions.NO_PADDING


def substitute(workspace: Workspace, spared: Collection[str] = ()) -> None:
    """Let the model read what each input is assumed to hold. The passes do the rest."""
    for value, content, _ in _assumed(workspace.model):
        readers = [(n, at) for n, at in uses(value) if n.op_type != "Shape" and not is_check(n)]
        if readers and value.name not in spared:
            m = Match(workspace, workspace.model.graph[0])
            m.shares = False
            known = m.op.Expand(m.cast(content(m, value), m.dtype(value)), shape_of(m, value))
            m.keep_only([known])
            install(workspace, m, m.root)
            for reader, index in readers:
                reader.replace_input_with(index, known)
            workspace.is_current, workspace.journal.counts_on_names = False, True


def check(workspace: Workspace) -> None:
    """Have the result stop unless its inputs are as assumed."""
    had = checks.described(workspace.model)
    for value, content, fault in _assumed(workspace.model):
        if (violation := f"{value.name} {fault}; {_LIFTS}") not in had:
            m = builder(workspace, workspace.model.graph[-1])
            pair = (m.cast(each, host_type(m)) for each in (value, content(m, value)))
            finish(workspace, m, stop_unless_equal(m, *pair), violation)


def _assumed(model: ir.Model) -> Iterator[tuple[ir.Value, Content, str]]:
    for mask in conventions.masks(model):
        yield mask, lambda m, _: m.constant(1, Type.INT64), "is not all ones"
    if (positions := conventions.tokens(model, conventions.POSITIONS)) is not None:
        yield positions, _counted_on, "do not count on from the cache"


def _counted_on(m: Match, positions: ir.Value) -> ir.Value:
    """The mask knows best how much is cached: a cache may be a dummy, or have room for more."""
    model, tokens = m.facts.model, _length(m, positions, 1)
    pasts, mask = conventions.pasts(model), conventions.tokens(model, conventions.MASK)
    if not pasts:
        return m.op.Range(0, tokens, 1)
    start = _length(m, pasts[0], 2) if mask is None else m.op.Sub(_length(m, mask, 1), tokens)
    return m.op.Range(start, m.op.Add(start, tokens), 1)


def _length(m: Match, value: ir.Value, axis: int) -> ir.Value:
    return m.op.Gather(shape_of(m, value), axis)
