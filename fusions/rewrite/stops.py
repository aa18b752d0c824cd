"""How a check is built, and how it ends a run.

Each ends in a node that fails, and whose name says why: the runtime puts that name in its error.
Nothing reads its result, and the runtime runs such nodes all the same.
"""

import numpy as np
import onnx_ir as ir

from fusions.graph import CHECK, Type
from fusions.rewrite.edit import install
from fusions.rewrite.lengths import host_type
from fusions.rewrite.match import Match
from fusions.rewrite.workspace import Workspace

STOP = f"{CHECK}: "


def builder(workspace: Workspace, before: ir.Node) -> Match:
    m = Match(workspace, before)
    m.builds_check = True
    return m


def finish(workspace: Workspace, m: Match, last: ir.Value, violation: str | None = None) -> None:
    m.keep_only([last])
    for node in m.built:
        node.name = f"{CHECK}/{node.op_type}"
    if violation is not None:
        m.built[-1].name = STOP + violation
    install(workspace, m, m.root)


def stop_unless_zero(m: Match, numbers: ir.Value) -> ir.Value:
    """An index over 0 is out of range for a table of one element. Gather reports that as an error,
    where other operators throw, which loses the name in browsers and leaves the session locked."""
    return m.op.Gather(np.zeros(1, host_type(m).numpy()), m.cast(numbers, Type.INT64))


def stop_unless_equal(m: Match, a: ir.Value, b: ir.Value) -> ir.Value:
    return stop_unless_zero(m, m.op.Concat(m.op.Sub(a, b), m.op.Sub(b, a), axis=0))
