"""The MultiHeadAttention operator: reading one, and building one that is right on its owner."""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.graph import MICROSOFT, attribute, is_used, operand, result
from fusions.providers.hazards import FLASH_QUERIES, is_whole_or_usual
from fusions.providers.names import JS, WEBGPU
from fusions.providers.traits import BROWSER
from fusions.rewrite import Match, any_op
from fusions.rewrite.reshaping import expand, reshape, transpose

fused = any_op(f"{MICROSOFT}.MultiHeadAttention")


@dataclasses.dataclass(frozen=True)
class Attention:
    query: ir.Value
    """[batch, queries, heads * size]"""
    key: ir.Value
    """[batch, keys, heads * size], or [batch, heads, keys, size]; and so is `value`."""
    value: ir.Value
    heads: int
    scale: float | None
    bias: ir.Value | None = None
    past: Sequence[ir.Value | None] = ()
    projection_bias: ir.Value | None = None

    @classmethod
    def of(cls, m: Match) -> "Attention | None":
        """Read the root, unless it uses something that these rules do not model."""
        node = m.root
        past = node.inputs[6:8] if operand(node, 6) else ()
        if any(operand(node, index) for index in (3, 4, 8, 9)) or attribute(node, "unidirectional"):
            return None
        if operand(node, 2) is None or any(map(is_used, node.outputs[3 if past else 1 :])):
            return None
        if past and not (operand(node, 7) and result(node, 1) and result(node, 2)):
            return None
        heads, scale = attribute(node, "num_heads"), attribute(node, "scale")
        return cls(m.input(0), m.input(1), m.input(2), heads, scale, operand(node, 5), past)

    def build(self, m: Match) -> Sequence[ir.Value]:
        """Return the result and, if there is a past, the present key and value."""
        batch, queries, width = m.shape(self.query)
        query, scale = self.query, self.scale
        if scale and {m.owner, m.target.provider} & BROWSER and self.projection_bias is None:
            size = m.fixed(dims.divide(width, self.heads), "head size")
            if not is_whole_or_usual(scale, size):
                query, scale = m.op.Mul(query, scale), 1.0
        bias, key, value = self.bias, self.key, self.value
        if len(m.shape(key)) == 4 and m.shape(key) != m.shape(value):
            key, value = join_heads(m, key), join_heads(m, value)
        if bias is not None:
            keys = m.shape(self.key)[-2] + (m.shape(self.past[0])[2] if self.past else 0)
            lead = (batch, self.heads) if m.target.provider == JS else m.shape(bias)[:2]
            bias = expand(m, bias, (*lead, queries, keys))
        portable = avoids_flash(m, queries)
        cached = bool(self.past)
        outputs = m.emit(
            "MultiHeadAttention",
            *(query, key, value, self.projection_bias, None, bias, *self.past),
            domain=MICROSOFT,
            outputs=[True, cached, cached, True] if portable else 3 if cached else 1,
            num_heads=self.heads,
            scale=scale,
        )
        if portable:
            outputs[3].dtype = m.dtype(self.query)  # The runtime cannot infer it.
        return outputs[:3]


def avoids_flash(m: Match, queries: Dim) -> bool:
    """Return whether the kernel must be kept off WebGPU's flash path, by asking for its scores."""
    exposed = WEBGPU in (m.owner, m.target.provider) and m.target.adapter == "any"
    return exposed and not m.sizes.at_most(queries, FLASH_QUERIES - 1)


def join_heads(m: Match, value: ir.Value) -> ir.Value:
    """[batch, heads, tokens, size] -> [batch, tokens, heads * size]"""
    batch, heads, tokens, size = m.shape(value)
    return reshape(m, transpose(m, value, (0, 2, 1, 3)), (batch, tokens, heads * size))


def split_heads(m: Match, value: ir.Value, heads: int) -> ir.Value:
    """[batch, tokens, heads * size] -> [batch, heads, tokens, size]"""
    batch, tokens, width = m.shape(value)
    size = m.fixed(dims.divide(width, heads), "head size")
    return transpose(m, reshape(m, value, (batch, tokens, heads, size)), (0, 2, 1, 3))
