from fusions import weights
from fusions.analysis import dims
from fusions.analysis.operators import RESHAPES
from fusions.graph import attribute, constant, kind, operand, producer, sole_reader
from fusions.passes.operands import is_row
from fusions.rewrite import Match, Replacement, op, rule, var
from fusions.rewrite.reshaping import reshape

x, w = var(), var()


@rule(op.Gemm(x, w, ...))
def gemm_transpose_folding(m: Match) -> Replacement:
    """Store a Gemm's weights transposed, since the kernel is slow to do that itself."""
    if not attribute(m.root, "transB") or constant(m[w]) is None or len(m.shape(m[w])) != 2:
        return None
    return m.copy(m.root, m[x], weights.transposed(m.weight(m[w])), transB=None)


@rule(op.Gemm(x, w, ...) | op.MatMul(x, w))
def gemm_unwrapping(m: Match) -> Replacement:
    """Turn Reshape -> Gemm -> Reshape into MatMul and Add, so that the bias can join what follows
    and projections can be packed."""
    flatten, reader = producer(m[x], *RESHAPES), sole_reader(m.output)
    if flatten is None or reader is None or kind(reader) not in RESHAPES or not constant(m[w]):
        return None
    settings = [attribute(m.root, *each) for each in (("transA", 0), ("transB", 0), ("alpha", 1))]
    if settings != [0, 0, 1] or len(m.shape(m[w])) != 2 or len(m.shape(m[x])) != 2:
        return None
    (rows, width), after = m.shape(m[x]), m.shape(reader.outputs[0])
    leads = (after[:count] for count in range(2, len(after)))
    if (lead := next((each for each in leads if dims.product(each) == rows), None)) is None:
        return None
    bias, product = operand(m.root, 2), m.op.MatMul(reshape(m, m[x], (*lead, width)), m[w])
    if bias is not None:
        if attribute(m.root, "beta", 1) != 1 or not is_row(m, bias, product):
            return None
        product = m.op.Add(product, bias)
    return reshape(m, product, m.shape(m.output))
