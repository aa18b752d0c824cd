from fusions import weights
from fusions.graph import attribute, constant
from fusions.passes.operands import own_weight
from fusions.rewrite import Match, Replacement, Stage, op, rule, var

x, w = var(), var()


@rule(op.Gemm(x, w, ...), stage=Stage.MERGE)
def gemm_transpose_folding(m: Match) -> Replacement:
    """Store a Gemm's weights transposed, since the kernel is slow to do that itself."""
    if not attribute(m.root, "transB") or constant(m[w]) is None or len(m.shape(m[w])) != 2:
        return None
    return m.copy(m.root, m[x], weights.transposed(own_weight(m, m[w])), transB=None)
