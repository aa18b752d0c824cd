"""Other forms of the operators on weights of a few bits."""

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.graph import Array
from fusions.passes.repair.pieces import Outputs, cropped, first, padded
from fusions.rewrite import Match
from fusions.rewrite.reshaping import reshape

_BLOCK, _WORD = 32, 4


def positive_axis(m: Match, node: Site) -> Outputs:
    return m.copy(node.node, axis=node.axis(1, len(node.shape())))


def dequantized(m: Match, node: Site) -> Outputs:
    dtype, rank = m.dtype(node.node.outputs[0]), len(node.shape())

    def spread(name: str) -> ir.Value:
        value = m.cast(node.value(name), dtype)
        if block := node.attribute("block_size"):
            axis = node.axis(1, rank)
            return m.op.Gather(value, np.arange(node.fixed(0, axis)) // block, axis=axis)
        if (count := dims.product(m.shape(value))) == 1:
            return reshape(m, value, ())
        return reshape(m, value, (count, *[1] * (rank - 1 - node.axis(1, rank))))

    codes = m.cast(first(node), dtype)
    codes = m.op.Sub(codes, spread("x_zero_point")) if node.has("x_zero_point") else codes
    return m.op.Mul(codes, spread("x_scale"))


def separate_bias(m: Match, node: Site) -> Outputs:
    return m.op.Add(m.copy(node.node, bias=None), node.value("bias"))


def whole_blocks(m: Match, node: Site) -> Outputs:
    extra = -node.count("K") % node.count("block_size")
    wider = padded(m, first(node), {len(node.shape()) - 1: (0, extra)})
    return m.copy(node.node, wider, K=node.count("K") + extra)


def whole_bytes(m: Match, node: Site) -> Outputs:
    """Add blocks until the zero points of a row fill their last byte."""
    each, last = 8 // node.count("bits", 4), len(node.shape()) - 1
    blocks, width = node.fixed("scales", -1), node.fixed(0, -1) * each
    extra = -blocks % each
    more = (blocks + extra) * node.count("block_size", 128) - width
    table = padded(m, first(node), {last: (0, more // each)})
    wide = m.copy(node.node, table, scales=padded(m, node.value("scales"), {last: (0, extra)}))
    return cropped(m, wide, {len(m.shape(wide)) - 1: (0, more)})


def as_bytes(m: Match, node: Site) -> Outputs:
    """In bytes the numbers are unsigned, and their zero point is 8 unless one is given."""
    rank, shift = len(node.shape()), 8 * node.dtype().is_signed()
    along = node.attribute("gather_axis", 0) % rank, node.attribute("quantize_axis", 1) % rank
    if along != (0, rank - 1) or node.fixed(0, -1) % 2 or not m.target.cpu_fallback:
        return None

    def packed(numbers: Array) -> Array:
        nibbles = (numbers.astype(np.int8) + shift).astype(np.uint8)
        nibbles = np.pad(nibbles, [(0, 0)] * (rank - 1) + [(0, nibbles.shape[-1] % 2)])
        return np.asarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4)

    table = m.weight(node.value("data"))
    if table.nbytes > weights.WHOLE_BYTES:
        return None
    given = node.operand("zero_points")
    if given is None and shift:
        return m.copy(node.node, packed(table.numpy()))
    zeros = m.weight(given).numpy() if given else np.zeros(dims.static(node.shape("scales")) or ())
    return m.copy(node.node, packed(table.numpy()), zero_points=packed(zeros))


def more_columns(m: Match, node: Site) -> Outputs:
    columns = node.count("N")
    extra = -columns % _WORD

    def by_column(name: str) -> ir.Value:
        value = node.value(name)
        each = dims.number(dims.product(m.shape(value))) // columns
        rows = value if name == "B" else reshape(m, value, (columns, each))
        wide = padded(m, rows, {0: (0, extra)})
        return wide if name == "B" else reshape(m, wide, ((columns + extra) * each,))

    names = (name for name in ("B", "scales", "zero_points", "bias") if node.has(name))
    wide = m.copy(node.node, N=columns + extra, **{name: by_column(name) for name in names})
    return cropped(m, wide, {len(node.shape()) - 1: (0, extra)})


def smaller_blocks(m: Match, node: Site) -> Outputs:
    columns, block, bits = node.count("N"), node.count("block_size"), node.count("bits", 4)
    count, each = -(-node.count("K") // _BLOCK), block // _BLOCK
    blocks, size = -(-node.count("K") // block), _BLOCK * bits // 8
    codes = reshape(m, node.value("B"), (columns, blocks * each, size))
    scales = reshape(m, node.value("scales"), (columns, blocks))
    scales = m.op.Gather(scales, np.arange(count) // each, axis=1)

    def repeated(packed: Array) -> Array:
        flags = np.unpackbits(packed.reshape(columns, -1), axis=1, bitorder="little")
        points = flags.reshape(columns, -1, bits)[:, np.arange(count) // each]
        return np.packbits(points.reshape(columns, -1), axis=1, bitorder="little")

    zeros = None
    if node.has("zero_points"):
        shape = columns, -(-count * bits // 8)
        given = m.weight(node.value("zero_points"))
        zeros = weights.whole(("blocks", each, count), repeated, given, shape=shape)
        if zeros is None:
            return None
    kept = cropped(m, codes, {1: (0, blocks * each - count)})
    return m.copy(node.node, B=kept, scales=scales, zero_points=zeros, block_size=_BLOCK)
