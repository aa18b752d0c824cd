"""Operators that carry a state along a sequence."""

from typing import Any

import numpy as np

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft
from fusions.probe.forms.table import form
from fusions.providers.hazard import fused

_ACTIVATIONS = ("Tanh", "Sigmoid", "Relu", "HardSigmoid", "Softsign")
_RULES = ("linear", "gated", "delta", "gated_delta")


@form("LSTM", "GRU", variety=3)
def _recurrent(d: Draft) -> Case:
    dice, is_lstm = d.dice, d.op == "LSTM"
    steps, batch, width, hidden = d.length(7), d.length(5), d.length(33), d.length(65)
    direction = dice.pick(None, "reverse", "bidirectional")
    ways, gates = 2 if direction == "bidirectional" else 1, hidden * (4 if is_lstm else 3)
    shapes = {"B": [ways, 2 * gates], "P": [ways, 3 * hidden]}
    shapes |= {name: [ways, batch, hidden] for name in ("initial_h", "initial_c")}
    extras: dict[str, Any] = {k: d.weight(v) for k, v in shapes.items() if dice.chance(0.4)}
    if dice.chance(0.25):
        extras["sequence_lens"] = d.integers([batch], dice.pick(1, 0), steps, Type.INT32)
    if dice.chance(0.25):
        extras["activations"] = [dice.among(_ACTIVATIONS) for _ in range(ways * (2 + is_lstm))]
    present = [not dice.chance(0.2), dice.chance(), is_lstm and dice.chance()]
    return d.node(
        d.data([steps, batch, width]),
        d.weight([ways, gates, width], -0.3, 0.3),
        d.weight([ways, gates, hidden], -0.2, 0.2),
        outputs=present if any(present) else 1,
        hidden_size=hidden,
        direction=direction,
        clip=dice.maybe(0.5, 0.2),
        input_forget=dice.maybe(1, 0.15),
        linear_before_reset=dice.maybe(1),
        **extras,
    )


@form(fused("CausalConvWithState"), fused("VarlenCausalConvWithState"))
def _causal_conv(d: Draft) -> Case:
    batch, channels, tokens, size = d.length(3), d.length(65), d.length(33), d.dice.between(2, 4)
    dilation, is_ragged = d.dice.pick(None, 2), d.takes("initial_state")
    state = d.data([batch, channels, (size - 1) * (dilation or 1)])
    return d.node(
        d.data([batch * tokens, channels] if is_ragged else [batch, channels, tokens]),
        d.weight([channels, 1, size]),
        cumulative_sequence_length=d.given(np.arange(batch + 1) * tokens, Type.INT32),
        bias=d.weight([channels]) if d.dice.chance() else None,
        past_state=d.dice.maybe(state),
        initial_state=state,
        outputs=2,
        dilation=dilation,
        activation=d.dice.maybe("silu"),
    )


@form(fused("LinearAttention"), variety=2)
def _linear_attention(d: Draft) -> Case:
    tokens, groups = [d.length(3), d.length(33)], d.length(3)
    heads, keys, values = groups * d.dice.between(1, 2), d.length(65), d.length(65)
    rule, size = d.dice.among(_RULES), keys**-0.5
    decay = d.data([*tokens, groups * d.dice.pick(1, keys)], -1, 0)
    return d.node(
        d.data([*tokens, heads * keys]),
        d.data([*tokens, groups * keys], -size, size),
        d.data([*tokens, groups * values]),
        past_state=d.dice.maybe(d.data([tokens[0], groups, keys, values])),
        decay=decay if "gated" in rule else None,
        beta=d.data([*tokens, d.dice.pick(groups, 1)], 0, 1) if "delta" in rule else None,
        outputs=2,
        q_num_heads=heads,
        kv_num_heads=groups,
        update_rule=rule,
        scale=d.dice.maybe(0.5),
    )


@form(fused("GatedDeltaNet"))
def _gated_delta(d: Draft) -> Case:
    tokens, groups = d.length(33), d.length(3)
    heads, keys, values = groups * d.dice.between(1, 2), d.length(65), d.length(65)
    rule, size = d.dice.among(_RULES), keys**-0.5
    return d.node(
        d.data([tokens, groups, keys]),
        d.data([tokens, groups, keys], -size, size),
        d.data([tokens, heads, values]),
        decay=d.data([tokens, heads], -1, 0, dtype=Type.FLOAT) if "gated" in rule else None,
        beta=d.data([tokens, heads], 0, 1, dtype=Type.FLOAT) if "delta" in rule else None,
        initial_state=d.data([1, heads, values, keys], dtype=Type.FLOAT),
        outputs=2,
        update_rule=rule,
        qk_l2_norm=d.dice.maybe(1),
    )


@form(fused("LinearAttentionGate"))
def _linear_attention_gate(d: Draft) -> Case:
    shape, has_rate = [d.length(3), d.rows(33), d.length(33)], d.dice.chance()
    return d.node(
        d.data(shape, large=30),
        *(d.weight(shape[-1:], dtype=Type.FLOAT) for _ in range(2)),
        d.data(shape, large=30) if has_rate else None,
        outputs=1 + has_rate,
    )
