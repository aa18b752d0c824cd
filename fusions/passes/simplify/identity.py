from fusions.graph import is_used
from fusions.rewrite import Match, Replacement, any_op, cleanup, op, var

x = var()


@cleanup(op.Identity(x))
def identity_elimination(m: Match) -> Replacement:
    """Removes Identity, and Dropout that is not training."""
    return m[x]


@identity_elimination.rule(any_op("Dropout"))
def _dropout(m: Match) -> Replacement:
    flag = m.site().operand("training_mode")
    is_off = flag is None or m.fact(flag).items == (0,)
    m.require(is_off and m.opset >= 7, "it may be training")  # Before 7, it is by default.
    m.require(not any(map(is_used, m.root.outputs[1:])), "its mask is read")
    return m.input()
