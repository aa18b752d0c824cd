"""Operators on weights of a few bits."""

import math
from typing import Any

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft, Lengths, Operand
from fusions.probe.forms.table import form
from fusions.providers.hazard import fused


def _codes(d: Draft, shape: Lengths, dtype: Type = Type.UINT8) -> Operand:
    """Types of less than a byte cannot be fed, so those are constants."""
    low, high = (int(dtype.min), int(dtype.max)) if dtype.bitwidth <= 8 else (-70_000, 70_000)
    codes = d.integers(shape, low, high, dtype)
    return codes._replace(is_constant=codes.is_constant or dtype.bitwidth < 8)


def _packed(d: Draft, shape: Lengths) -> Operand:
    return _codes(d, shape)._replace(is_constant=not d.dice.chance(0.2))


def _granularity(d: Draft, shape: Lengths) -> tuple[Lengths, dict[str, Any]]:
    """Return the shape of the scales, and the attributes that go with it."""
    styles = ["tensor", *(["axis"] if d.takes("axis") and shape else [])]
    style = d.dice.among([*styles, "block"] if d.takes("block_size") and shape else styles)
    axis = None if style == "tensor" else d.axis(len(shape))
    block, scales = None, d.dice.pick([], [1]) if axis is None else [shape[axis]]
    if style == "block" and axis is not None:
        block, scales = d.dice.pick(2, 4, 3, 16, 32), list(shape)
        scales[axis] = math.ceil(shape[axis] / block)
    return scales, {"axis": axis, "block_size": block}


@form("DequantizeLinear", variety=5)
def _dequantize(d: Draft) -> Case:
    shape = d.shape(d.rank(0, 4), 3000)
    if d.dtype.bitwidth < 8:
        shape = [min(length, 300) for length in shape]
    scales, attributes = _granularity(d, shape)
    has_zero = d.dtype != Type.INT32 and d.dice.chance(0.7)
    return d.node(
        _codes(d, shape, d.dtype),
        d.weight(scales, 0.1, 1, dtype=Type.FLOAT),
        _codes(d, scales, d.dtype) if has_zero else None,
        **attributes,
    )


@form("QuantizeLinear", variety=3)
def _quantize(d: Draft) -> Case:
    """The scale is a power of two, so that no rounding of the quotient decides a code."""
    scales, attributes = _granularity(d, shape := d.shape(d.rank(0, 4), 3000))
    scale = d.dice.pick(0.25, 2**-6)
    return d.node(
        d.data(shape, large=100),
        d.weight(scales, scale, scale),
        _codes(d, scales, d.dice.pick(Type.UINT8, Type.INT8)) if d.dice.chance(0.7) else None,
        **attributes,
    )


@form(fused("MatMulNBits"), variety=6)
def _matmul_bits(d: Draft) -> Case:
    bits, block = d.dice.pick(4, 4, 8, 2), d.dice.pick(32, 16, 64, 128)
    inner = d.dice.pick(block * d.length(8), d.length(513))
    columns, blocks = d.length(129), math.ceil(inner / block)
    lead = [*([d.length(3)] if d.dice.chance() else []), d.rows(65)]
    size = 2**-bits * inner**-0.5
    zeros = [columns, math.ceil(blocks * bits / 8)]
    return d.node(
        d.data([*lead, inner], large=300),
        _packed(d, [columns, blocks, block * bits // 8]),
        d.weight(d.dice.pick([columns, blocks], [columns * blocks]), size, 4 * size),
        zero_points=_packed(d, d.dice.pick(zeros, [math.prod(zeros)])) if d.dice.chance() else None,
        bias=d.weight([columns]) if d.dice.chance(0.3) else None,
        K=inner,
        N=columns,
        bits=bits,
        block_size=block,
    )


@form(fused("MatMulNBitsMlp"), fused("MatMulNBitsQkv"))
def _norm_and_projections(d: Draft) -> Case:
    inner, wide, narrow = 32 * d.length(8), d.length(129), d.length(33)
    is_mlp, has_skip = d.op == "MatMulNBitsMlp", d.dice.chance()
    widths = {"gate": wide, "up": wide} if is_mlp else {"q": wide, "k": narrow, "v": narrow}
    shape, operands = [d.length(2), d.length(33), inner], dict[str, Any]()
    lines = [f"total = {'Add(A, skip)' if has_skip else 'Identity(A)'}"]
    lines.append("normal = SimplifiedLayerNormalization <epsilon = 1e-5> (total, norm_scale)")
    for name, width in widths.items():
        operands[f"{name}_B"] = _packed(d, [width, inner // 32, 16])
        operands[f"{name}_scales"] = d.weight([width, inner // 32], 0.01, 0.04)
        sizes = f"K = {inner}, N = {width}, bits = 4, block_size = 32"
        call = f"com.microsoft.MatMulNBits <{sizes}> (normal, {name}_B, {name}_scales)"
        lines.append(f"{name.upper()} = {call}")
    if is_mlp:
        lines += ["active = com.microsoft.QuickGelu <alpha = 1.0> (GATE)", "Y = Mul(active, UP)"]
    return d.node(
        d.data(shape),
        d.data(shape) if has_skip else None,
        d.weight([inner]),
        outputs=1 if is_mlp else 3,
        truth="\n".join(lines),
        K=inner,
        N=wide,
        Nq=wide,
        Nkv=narrow,
        bits=4,
        block_size=32,
        activation="silu",
        epsilon=1e-5,
        **operands,
    )


@form(fused("MatMulBnb4"))
def _matmul_bnb4(d: Draft) -> Case:
    block, inner, columns = d.dice.pick(16, 64), d.length(257), d.length(65)
    return d.node(
        d.data([d.rows(33), inner]),
        _packed(d, [math.ceil(inner * columns / 2)]),
        d.weight([math.ceil(inner * columns / block)], 0.1, 1),
        K=inner,
        N=columns,
        block_size=block,
        quant_type=d.dice.between(0, 1),
    )


@form(fused("GatherBlockQuantized"), variety=2)
def _gather_quantized(d: Draft) -> Case:
    is_bytes = d.dtype == Type.UINT8
    bits, block = d.dice.pick(4, 8, 2) if is_bytes else 4, d.dice.pick(16, 32, 128)
    each = 8 // bits if is_bytes else 1
    rows, width = d.length(33), d.dice.pick(block * d.length(4), 4 * d.length(33))
    blocks = math.ceil(width / block)
    zeros = _codes(d, [rows, math.ceil(blocks / each)], d.dtype)._replace(is_constant=True)
    kind = d.dice.pick(Type.INT64, Type.INT32)
    indices = d.integers(d.shape(d.rank(1, 2), 40), d.dice.pick(0, -rows), rows - 1, kind)
    return d.node(
        _codes(d, [rows, width // each], d.dtype)._replace(is_constant=True),
        indices._replace(is_constant=False),
        d.weight([rows, blocks], 0.1, 1, dtype=Type.FLOAT),
        d.dice.maybe(zeros),
        bits=bits if bits != 4 else None,
        block_size=block,
    )


@form(fused("MoE"), fused("QMoE"))
def _experts(d: Draft) -> Case:
    tokens, experts = d.length(17), d.length(8, least=2)
    width, inner = 32 * d.length(3), 32 * d.length(3)
    activation = d.dice.pick("swiglu", "relu", "silu", "gelu")
    bits, operands = d.dice.pick(4, 8), dict[str, Any]()
    sizes = {"fc1": (inner * (2 if activation == "swiglu" else 1), width), "fc2": (width, inner)}
    for name, (rows, columns) in sizes.items():
        if d.op == "QMoE":
            operands[f"{name}_experts_weights"] = _packed(d, [experts, rows, columns * bits // 8])
            operands[f"{name}_scales"] = d.weight([experts, rows], 2**-bits / 4, 2**-bits / 2)
        else:
            operands[f"{name}_experts_weights"] = d.weight([experts, rows, columns], -0.2, 0.2)
        if d.dice.chance():
            operands[f"{name}_experts_bias"] = d.weight([experts, rows])
    return d.node(
        d.data([1, tokens, width]),
        d.data([tokens, experts]),
        k=d.dice.between(1, 2),
        activation_type=activation,
        swiglu_fusion=1 if activation == "swiglu" else None,
        normalize_routing_weights=d.dice.pick(1, int(d.op == "QMoE")),  # The CPU's always does.
        expert_weight_bits=bits,
        **operands,
    )
