"""Models whose activations are quantized in every run, which only the CPU does well."""

from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.graph import Array, Type, array, attribute, constant, kind, operand, operands, producer
from fusions.lossy import matrices
from fusions.lossy.matrices import BLOCK, Quantized
from fusions.passes.repair.mending import mended
from fusions.providers.hazard import EMPTY
from fusions.rewrite import Editor, Match, Replacement, any_op, op, var
from fusions.weights import Tensor

integers, live, fixed = any_op("MatMulInteger", "ConvInteger"), var(), var()
rescaled = op.Mul(op.Cast(integers, ...), op.Mul(live, fixed))


class Bytes(NamedTuple):
    """A weight of 8 bits with one output in each row, and a scale and a zero point for each."""

    codes: Tensor
    scales: Array
    zeros: Array

    @classmethod
    def of(cls, codes: Tensor, scale: ir.Value | None, zero: ir.Value | None) -> "Bytes | None":
        count = weights.dims(codes)[0]
        scales, zeros = array(scale), np.zeros(1) if zero is None else array(zero)
        if scales is None or zeros is None or {scales.size, zeros.size} - {1, count}:
            return None
        if codes.dtype not in (Type.INT8, Type.UINT8) or scales.dtype != np.float32:
            return None
        return cls(codes, *(np.broadcast_to(each.ravel(), count) for each in (scales, zeros)))

    def as_floats(self) -> Tensor:
        shape = weights.dims(self.codes)

        def compute(start: int, stop: int) -> Array:
            scales, zeros = (each[start:stop].astype(np.float32) for each in self[1:])
            return np.asarray((weights.rows(self.codes, start, stop).T - zeros) * scales).T

        recipe = "floats", self.scales.tobytes(), self.zeros.tobytes()
        return weights.Derived(Type.FLOAT, shape, compute, recipe, self.codes)

    def in_blocks(self) -> Quantized | None:
        """The same numbers, as the block kernels take them."""
        shape, shift = weights.dims(self.codes), 128 * self.codes.dtype.is_signed()
        if len(shape) != 2 or shape[1] % BLOCK:
            return None

        def compute(start: int, stop: int) -> Array:
            codes = weights.rows(self.codes, start, stop).astype(np.int16) + shift
            return codes.astype(np.uint8).reshape(stop - start, -1, BLOCK)

        def spread(column: Array) -> Tensor:
            return ir.Tensor(column[:, None].repeat(shape[1] // BLOCK, 1))

        blocks = shape[0], shape[1] // BLOCK, BLOCK
        zeros = (self.zeros.astype(np.int16) + shift).astype(np.uint8)
        codes = weights.Derived(Type.UINT8, blocks, compute, "blocks", self.codes)
        return Quantized(
            8, codes, spread(self.scales), spread(zeros) if any(zeros != 128) else None
        )


def restate(editor: Editor, keep_bytes: bool) -> None:
    """Compute on float activations, with the model's own weights as bytes or as floats."""
    actions = {"Mul": _product, "DequantizeLinear": _lookup}
    for node in editor.nodes(*actions):
        action = actions[node.op_type]
        if not (keep_bytes and editor.apply(node, partial(action, as_bytes=True), quietly=True)):
            editor.apply(node, partial(action, as_bytes=False))


def _product(m: Match, as_bytes: bool) -> Replacement:
    for found in rescaled.match(m.output, m.binding):
        node = found.values[integers].producer()
        assert node is not None
        quantizer, codes = producer(node.inputs[0], "DynamicQuantizeLinear"), _codes(node)
        if quantizer is None or (source := quantizer.inputs[0]) is None or codes is None:
            continue
        if (node.inputs[0], found.values[live], operand(node, 2)) != tuple(quantizer.outputs):
            continue
        if (given := Bytes.of(codes, found.values[fixed], operand(node, 3))) is None:
            continue
        m.include(*found.nodes)
        if kind(node) == "ConvInteger":
            m.excuses.add(EMPTY)  # No range can be found in an empty tensor.
            return mended(m, [m.op.Conv(source, given.as_floats(), **node.attributes)])[0]
        if as_bytes:
            return (blocks := given.in_blocks()) and matrices.product(m, source, blocks)
        return m.op.MatMul(source, weights.transposed(given.as_floats()))
    return None


def _codes(node: ir.Node) -> Tensor | None:
    if kind(node) == "ConvInteger":
        return constant(operand(node, 1))
    value, is_flipped = matrices.unflipped(operands(node)[1])
    if (tensor := constant(value)) is None or len(tensor.shape) != 2:
        return None
    return tensor if is_flipped else weights.transposed(tensor)


def _lookup(m: Match, as_bytes: bool) -> Replacement:
    gather = m.take(m.input(), "Gather")
    table = constant(gather.inputs[0]) if gather and not attribute(gather, "axis") else None
    if not (gather and table and (indices := gather.inputs[1])) or m.shape(m.input(1)):
        return None
    if (given := Bytes.of(table, m.input(1), operand(m.root, 2))) is None:
        return None
    if as_bytes:
        return (blocks := given.in_blocks()) and matrices.lookup(m, indices, blocks)
    return m.op.Gather(given.as_floats(), indices)
