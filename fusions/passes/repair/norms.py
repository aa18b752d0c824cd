"""Other forms of a norm."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.graph import is_used
from fusions.rewrite import Match


def zero_beta(m: Match, node: Site) -> Sequence[ir.Value]:
    width = dims.number(node.length("gamma", 0))
    return m.copy_all(node.node, beta=np.zeros(width, node.dtype("gamma").numpy()))


def view_between(m: Match, node: Site) -> ir.Value | None:
    if any(map(is_used, node.node.outputs[1:])):
        return None
    axis = node.attribute("axis", -1)
    lifted = m.op.Unsqueeze(node.value("X"), axes=[0])
    return m.op.Squeeze(m.copy(node.node, lifted, axis=axis + (axis >= 0), outputs=1), axes=[0])


def with_mean(m: Match, node: Site) -> Sequence[ir.Value]:
    return m.copy_all(node.node, outputs=3)
