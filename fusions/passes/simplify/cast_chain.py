import numpy as np
import onnx_ir as ir

from fusions.graph import FLOATS, INTEGERS, Type, attribute
from fusions.rewrite import Match, Replacement, cleanup, op, var

_PLAIN = FLOATS | INTEGERS | {Type.BOOL}

x, table = var(), var()
inner = op.Cast(x, ...)


@cleanup(op.Cast(inner, ...))
def cast_chain_elimination(m: Match) -> Replacement:
    """Skips a Cast that can change no value, unless it gives an output of the model."""
    source, middle, final = m.dtype(m[x]), m.dtype(m[inner]), m.dtype(m.output)
    m.require({source, middle, final} <= _PLAIN, "a type has its own rounding")
    # Out of range, a float and an integer become different integers.
    same_route = final not in INTEGERS or (source in FLOATS) == (middle in FLOATS)
    m.require(
        _holds(m, middle, m[x]) and (same_route or _holds(m, final, m[x])), "a value may change"
    )
    m.require(Type.DOUBLE not in (source, middle) or source == final, "it may round twice")
    return m[x] if source == final and not m.output.is_graph_output() else m.copy(m.root, m[x])


@cast_chain_elimination.rule(op.Cast(x, ...))
def _to_own_type(m: Match) -> Replacement:
    same = attribute(m.root, "to") == m.dtype(m[x])
    return m[x] if same and not m.output.is_graph_output() else None


@cast_chain_elimination.rule(
    op.Gather(table, inner, ...) | op.ms.GatherBlockQuantized(table, inner, ...)
)
def _of_indices(m: Match) -> Replacement:
    widened = (m.dtype(m[x]), m.dtype(m[inner])) == (Type.INT32, Type.INT64)
    return m.copy(m.root, m[table], m[x]) if widened else None


def _holds(m: Match, dtype: Type, value: ir.Value) -> bool:
    """Return whether a type can represent every element that a value may have."""
    source = m.dtype(value)
    if source in FLOATS:
        return dtype in (source, Type.DOUBLE) or (dtype == Type.FLOAT and source.bitwidth == 16)
    if dtype in FLOATS:
        limit = 2 ** (dtype.mantissa_bitwidth + 1)
        return m.ranges().within(value, -limit, limit)
    if dtype == Type.BOOL:
        return m.ranges().within(value, 0, 1)
    return m.ranges().within(value, np.iinfo(dtype.numpy()).min, np.iinfo(dtype.numpy()).max)
