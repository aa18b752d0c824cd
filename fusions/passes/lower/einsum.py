import re

import onnx_ir as ir

from fusions.analysis import dims
from fusions.graph import FLOATS, attribute
from fusions.rewrite import Match, Replacement, lowering, op, var
from fusions.rewrite.reshaping import reshape, transpose

a, b = var(), var()


@lowering(op.Einsum(a, b, ...))
def einsum_lowering(m: Match) -> Replacement:
    """Writes an Einsum that is a matrix product as MatMul, which is faster and which later passes
    understand."""
    equation = attribute(m.root, "equation").replace(" ", "")
    found = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", equation)
    if found is None or len(m.root.inputs) != 2 or m.dtype(m.output) not in FLOATS:
        return None
    left, right, out = found.groups()
    summed = [label for label in left if label in right and label not in out]
    repeats = any(len(set(labels)) < len(labels) for labels in found.groups())
    if repeats or not summed or set(left + right) != {*out, *summed}:
        return None
    lengths = dict(zip(left, m.shape(m[a], rank=len(left))))
    in_right = dict(zip(right, m.shape(m[b], rank=len(right))))
    agree = all(lengths.setdefault(label, dim) == dim for label, dim in in_right.items())
    m.require(agree, "an axis may be broadcast")
    batch = [label for label in out if label in left and label in right]
    rows = [label for label in out if label not in right]
    columns = [label for label in out if label not in left]

    def arranged(value: ir.Value, labels: str, *groups: list[str]) -> ir.Value:
        moved = transpose(m, value, [labels.index(label) for group in groups for label in group])
        return reshape(m, moved, [dims.product(map(lengths.__getitem__, g)) for g in groups])

    lead = [[label] for label in batch]
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    product = m.op.MatMul(
        arranged(m[a], left, *lead, *row_groups, summed),
        arranged(m[b], right, *lead, summed, columns),
    )
    order = [*batch, *rows, *columns]
    spread = reshape(m, product, [lengths[label] for label in order])
    return transpose(m, spread, [order.index(label) for label in out])
