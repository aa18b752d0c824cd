"""The guard that keeps a model from growing."""

from typing import NamedTuple

import onnx_ir as ir

from fusions.graph import constant, kind, operands, uses
from fusions.rewrite.match import Match
from fusions.rewrite.passes import Pass
from fusions.rewrite.workspace import Workspace
from fusions.weights import Derived

NEGLIGIBLE = 1024
"""Bytes that one edit may always add."""
_DEEPEST_RECIPE = 12


class Growth(NamedTuple):
    added: int = 0
    copied: tuple[ir.Value, ...] = ()


def check(workspace: Workspace, m: Match, by: Pass) -> Growth:
    """A changed copy of a shared weight is let in if its other readers may want the same copy,
    as the branches of a merged model do. If they turn out not to, the run starts again without.
    """
    tensors = [value.const_value for value in m.new_constants.values()]
    deep = any(isinstance(each, Derived) and each.depth > _DEEPEST_RECIPE for each in tensors)
    m.require(not deep, "the weight has been rewritten too often")
    added = sum(map(_bytes, m.new_constants.values()))
    if added <= NEGLIGIBLE:
        return Growth()
    kept = {value for node in m.built for value in node.inputs}
    dropped = [v for v in {v: None for n in m.nodes for v in operands(n)} if v not in kept]
    shared = tuple(v for v in dropped if _bytes(v) > NEGLIGIBLE and _other_readers(m, v))
    added -= sum(_bytes(value) for value in dropped if not _other_readers(m, value))
    if added <= NEGLIGIBLE:
        return Growth()
    if by.gain is not None:
        return Growth(added)
    liberties, matched = workspace.liberties, set(map(kind, m.nodes))
    for value in shared:
        hopeful = all(kind(reader) in matched for reader in _other_readers(m, value))
        allowed = liberties.uncopied is not None and value.name not in liberties.uncopied
        m.require(hopeful and allowed, f"{value.name!r} is shared, and would be stored twice")
    m.require(
        liberties.growth or added - sum(map(_bytes, shared)) <= NEGLIGIBLE, "the model would grow"
    )
    return Growth(added, shared)


def _bytes(value: ir.Value) -> int:
    tensor = constant(value)
    return 0 if tensor is None else tensor.nbytes


def _other_readers(m: Match, value: ir.Value) -> list[ir.Node]:
    return [node for node, _ in uses(value) if node not in m.nodes and node.graph is not None]
