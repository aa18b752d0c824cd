"""Restate what would stand in the way of a conversion."""

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.masks import MASKED
from fusions.analysis.operators import SELECTIONS, VIEWS
from fusions.analysis.views import view_chain
from fusions.graph import MICROSOFT, Type, array, attribute, constant, kind, operands, producer
from fusions.rewrite import Editor, Match, Replacement

_BIASED = {f"{MICROSOFT}.{name}Attention" for name in ("", "MultiHead", "GroupQuery")}


def expose_products(editor: Editor) -> None:
    for node in editor.nodes("Gemm"):
        editor.apply(node, _as_matmul, quietly=True)


def _as_matmul(m: Match) -> Replacement:
    site, matrix = m.site(), constant(m.input(1))
    if matrix is None or site.attribute("transA") or site.attribute("alpha", 1) != 1:
        return None
    flipped = weights.transposed(matrix) if site.attribute("transB") else m.input(1)
    result = m.op.MatMul(m.input(0), flipped)
    if (bias := site.operand("C")) is None:
        return result
    return m.op.Add(result, bias) if site.attribute("beta", 1) == 1 else None


def soften_masks(editor: Editor) -> None:
    """The least number of fp32 would become minus infinity, and a row of those gives NaN."""
    for node in editor.nodes(*_BIASED):
        editor.apply(node, _with_soft_bias, quietly=True)
    for node in list(editor.nodes("Softmax")):
        masking = producer(view_chain(operands(node)[0], VIEWS)[0], "Add", "Where")
        if masking is not None and editor.has(masking):
            editor.apply(masking, _with_soft_operands, quietly=True)


def _with_soft_bias(m: Match) -> Replacement:
    if (bias := m.site().operand("attention_bias")) is None or (soft := _soft(m, bias)) is bias:
        return None
    return dict(zip(m.root.outputs, m.copy_all(m.root, attention_bias=soft)))


def _with_soft_operands(m: Match) -> Replacement:
    inputs = [each if _is_scores(each) else _soft(m, each) for each in operands(m.root)]
    return None if inputs == operands(m.root) else m.copy(m.root, *inputs)


def _is_scores(value: ir.Value, depth: int = 8) -> bool:
    node = value.producer()
    if node is None or not depth or node.op_type == "Shape":
        return False
    return node.op_type in ("MatMul", "Einsum") or any(
        _is_scores(each, depth - 1) for each in operands(node)
    )


def _soft(m: Match, mask: ir.Value) -> ir.Value:
    """Raise the least numbers where the mask is still small: best in its constants."""
    if m.dtype(mask) != Type.FLOAT or m.ranges().within(mask, MASKED, np.inf):
        return mask
    if (content := array(mask)) is not None:
        return m.constant(np.maximum(content, np.float32(MASKED)))
    node = mask.producer()
    if node is not None and node.graph is m.graph and len(node.outputs) == 1:
        first, *rest = operands(node) or [mask]
        if kind(node) in SELECTIONS:
            return m.copy(node, _soft(m, first))
        if kind(node) == "Where":
            return m.copy(node, first, *(_soft(m, each) for each in rest))
        if kind(node) == "Cast" and attribute(node, "to") == m.dtype(first):
            return _soft(m, first)
    return m.op.Where(m.op.Less(mask, MASKED), MASKED, mask)
