from fusions import weights
from fusions.analysis import dims
from fusions.analysis.operators import RESHAPES
from fusions.graph import attribute, constant, kind, producer, sole_reader
from fusions.passes.operands import is_row
from fusions.rewrite import Match, Replacement, op, rule, var
from fusions.rewrite.reshaping import reshape

x, w = var(), var()


@rule(op.Gemm(x, w, ...))
def gemm_transpose_folding(m: Match) -> Replacement:
    """Stores a Gemm's weights transposed, so that the kernel need not transpose them in every
    run."""
    if not attribute(m.root, "transB") or constant(m[w]) is None or len(m.shape(m[w])) != 2:
        return None
    return m.copy(m.root, m[x], weights.transposed(m.weight(m[w])), transB=None)


@rule(op.Gemm(x, w, ...) | op.MatMul(x, w))
def gemm_unwrapping(m: Match) -> Replacement:
    """Some exporters flatten a tensor for a Gemm and restore its shape afterwards; this pass uses
    MatMul and Add, which need no reshaping and which later passes can fuse."""
    flatten, reader = producer(m[x], *RESHAPES), sole_reader(m.output)
    if flatten is None or reader is None or kind(reader) not in RESHAPES or not constant(m[w]):
        return None
    transposes = attribute(m.root, "transA") or attribute(m.root, "transB")
    if transposes or attribute(m.root, "alpha", 1) != 1:
        return None
    if len(m.shape(m[w])) != 2 or len(m.shape(m[x])) != 2:
        return None
    (rows, width), after = m.shape(m[x]), m.shape(reader.outputs[0])
    leads = (after[:count] for count in range(2, len(after)))
    if (lead := next((each for each in leads if dims.product(each) == rows), None)) is None:
        return None
    bias, product = m.site().operand("C"), m.op.MatMul(reshape(m, m[x], (*lead, width)), m[w])
    if bias is not None:
        if attribute(m.root, "beta", 1) != 1 or not is_row(m, bias, product):
            return None
        product = m.op.Add(product, bias)
    return reshape(m, product, m.shape(m.output))
