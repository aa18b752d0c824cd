"""The internal operator: all that has been proven about one attention."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site
from fusions.analysis.masks import Mask
from fusions.analysis.operators import ATTENTION, OWN_DOMAIN
from fusions.graph import operands
from fusions.rewrite import Match, any_op

recognized = any_op(ATTENTION)


class Rotary(NamedTuple):
    """What RotaryEmbedding is given to turn the queries and the new keys."""

    rows: ir.Value
    cos: ir.Value
    sin: ir.Value
    interleaved: int
    width: int
    """How much of each head it turns; 0 for all."""

    @classmethod
    def of(cls, node: Site) -> "Rotary":
        rows, cos, sin = map(node.value, ("position_ids", "cos_cache", "sin_cache"))
        interleaved = node.attribute("interleaved", 0)
        return cls(rows, cos, sin, interleaved, node.attribute("rotary_embedding_dim", 0))

    def turn(self, m: Match, value: ir.Value, heads: int) -> ir.Value:
        settings = {"interleaved": self.interleaved, "rotary_embedding_dim": self.width}
        return m.ms.RotaryEmbedding(
            value, self.rows, self.cos, self.sin, num_heads=heads, **settings
        )


@dataclasses.dataclass(frozen=True)
class Attention:
    """softmax(scale * query keys^T + bias) values, where `past` comes before the new keys."""

    query: ir.Value
    """[batch, queries, heads * size]"""
    key: ir.Value
    """[batch, groups, new keys, size]. The heads of a group share its keys and values."""
    value: ir.Value
    heads: int
    scale: float
    bias: ir.Value | None = None
    """Broadcast to [batch, heads, queries, keys]."""
    mask: Mask | None = None
    """What the bias amounts to, if it is no more than a mask."""
    past: tuple[ir.Value, ir.Value] | None = None
    rotary: Rotary | None = None

    @classmethod
    def of(cls, m: Match) -> "Attention":
        site = m.site(m.node(recognized))
        get, setting = site.operand, site.attribute
        past_key, past_value = get("past_key"), get("past_value")
        rows, cos, sin = get("rows"), get("cos"), get("sin")
        mask = Mask(bool(setting("causal")), setting("window"), get("padding"))
        turning = setting("interleaved"), setting("rotary_width")
        query, key, value, *_ = operands(site.node)
        return cls(
            query,
            key,
            value,
            heads=setting("heads"),
            scale=setting("scale"),
            bias=get("bias"),
            mask=None if setting("causal") is None else mask,
            past=(past_key, past_value) if past_key and past_value else None,
            rotary=Rotary(rows, cos, sin, *turning) if rows and cos and sin else None,
        )

    def build(self, m: Match) -> Sequence[ir.Value]:
        """Return the result and, if there is a past, the present keys and values."""
        for each in filter(None, (self.query, self.key, self.value, self.bias, *(self.past or ()))):
            m.shape(each)  # Refuse now, since no kernel can be chosen for an unknown shape.
        parts: dict[str, object] = {"heads": self.heads, "scale": self.scale, "bias": self.bias}
        if self.mask is not None:
            parts |= self.mask._asdict()
        if self.past is not None:
            parts |= dict(zip(("past_key", "past_value"), self.past))
        if self.rotary is not None:
            parts |= dict(zip(("rows", "cos", "sin", "interleaved", "rotary_width"), self.rotary))
        inputs, count = (self.query, self.key, self.value), 3 if self.past else 1
        return m.emit("Attention", *inputs, domain=OWN_DOMAIN, outputs=count, **parts)

    def groups(self, m: Match) -> int:
        return dims.number(m.shape(self.key)[1])

    def keys(self, m: Match) -> Dim:
        return m.shape(self.key)[2] + (m.shape(self.past[0])[2] if self.past else 0)
