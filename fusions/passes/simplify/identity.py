from fusions.graph import array, is_used, operand
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, var

x = var()


@cleanup(op.Identity(x))
def identity_elimination(m: Match) -> Replacement:
    """Remove Identity, and Dropout that is not training."""
    return m[x]


@identity_elimination.rule(any_op("Dropout"))
def _dropout(m: Match) -> Replacement:
    if (flag := operand(m.root, 2)) is not None:
        training = array(flag, limit=1)
        m.require(training is not None and not training.any(), "it may be training")
    m.require(not any(map(is_used, m.root.outputs[1:])), "its mask is read")
    m.require(m.opset >= 7, "it is training unless marked otherwise")
    return m.input()
