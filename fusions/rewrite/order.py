"""Where in its graph a replacement goes."""

from typing import NamedTuple

import onnx_ir as ir

from fusions.graph import operands, subgraphs, uses
from fusions.rewrite.guards import Changes
from fusions.rewrite.match import Match
from fusions.rewrite.workspace import Workspace

_MOST_DELAYED = 32


class Place(NamedTuple):
    before: ir.Node
    delayed: list[ir.Node]
    """Nodes that read a replaced value too early, and so have to move behind the replacement."""


def place_for(workspace: Workspace, m: Match, changes: Changes) -> Place:
    """Raise `Refusal` if there is none."""
    readers = [m.root] if m.built or m.output in changes else []
    if len(changes) > 1 or m.output not in changes:
        readers += [
            workspace.enclosing(reader, m.graph)
            for value in changes
            for reader, _ in uses(value)
            if reader not in m.nodes and reader.graph is not None
        ]
    first = min(readers or [list(m.nodes)[-1]], key=m.position)
    built = {value for node in m.built for value in node.outputs}
    given = (*changes.values(), *(value for node in m.built for value in operands(node)))
    needed = [value for value in given if value not in built]
    late = [v for v in needed if v in changes or not workspace.precedes(v, first)]
    if not late:
        return Place(first, [])
    delayed = _before_root(workspace, m, readers)
    can_wait = len(delayed) <= _MOST_DELAYED and not any(map(subgraphs, delayed))
    for value in needed:
        is_ready = value not in changes and m.is_ready(value) and value.producer() not in delayed
        m.require(
            is_ready and can_wait,
            f"{late[0].name!r} is not yet computed where the result is first read",
        )
    return Place(m.root, sorted(delayed, key=m.position))


def _before_root(workspace: Workspace, m: Match, readers: list[ir.Node]) -> set[ir.Node]:
    """Return those of some nodes, and of all that follow from them, that come before the root."""
    found, pending = set[ir.Node](), list(readers)
    while pending and len(found) <= _MOST_DELAYED:
        node = workspace.enclosing(pending.pop(), m.graph)
        if node not in found and m.position(node) < m.position(m.root):
            found.add(node)
            pending += (reader for value in node.outputs for reader in workspace.readers(value))
    return found
