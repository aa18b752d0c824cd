"""The weights that can be quantized, and the operators that read them once they are."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from fusions import weights
from fusions.graph import Array, Type, attribute, constant, kind, operands, producer
from fusions.passes.repair.mending import mended
from fusions.rewrite import Editor, Match
from fusions.weights import Tensor

BLOCK = 32
"""The size that the fast kernels take."""
_FEWEST = 4096
_CHUNK_BYTES = 16 << 20


@dataclasses.dataclass(eq=False)
class Matrix:
    """One stored weight. A table that is tied to a projection is one matrix with both readers."""

    value: ir.Value
    by_output: bool
    """Whether each stored row belongs to one output, as in a table."""
    products: list[ir.Node] = dataclasses.field(default_factory=list)
    lookups: list[ir.Node] = dataclasses.field(default_factory=list)

    @property
    def tensor(self) -> Tensor:
        """[outputs, inputs]"""
        assert self.value.const_value is not None
        stored = self.value.const_value
        return stored if self.by_output else weights.transposed(stored)

    @property
    def readers(self) -> list[ir.Node]:
        return [*self.products, *self.lookups]

    @property
    def block(self) -> int:
        return BLOCK if weights.dims(self.tensor)[1] % BLOCK == 0 else BLOCK // 2

    def chunks(self) -> Iterator[Array]:
        return weights.blocks(self.tensor, _CHUNK_BYTES)


class Quantized(NamedTuple):
    bits: int
    codes: Tensor
    """[outputs, blocks, bytes]"""
    scales: Tensor
    """[outputs, blocks]"""
    zeros: Tensor | None = None


def unflipped(value: ir.Value) -> tuple[ir.Value, bool]:
    """Look through the Transpose by which a projection reads the table that it is tied to."""
    flip = producer(value, "Transpose")
    is_flipped = flip is not None and attribute(flip, "perm", (1, 0)) == (1, 0)
    return (operands(flip)[0], True) if flip and is_flipped else (value, False)


def matrices(editor: Editor) -> list[Matrix]:
    found: dict[tuple[ir.Value, bool], Matrix] = {}
    for node in editor.nodes("MatMul", "Gather"):
        is_product = node.op_type == "MatMul"
        value, by_output = unflipped(operands(node)[1]) if is_product else (operands(node)[0], True)
        tensor = constant(value)
        if tensor is None or attribute(node, "axis", 0) or len(tensor.shape) != 2:
            continue
        is_whole = weights.dims(tensor)[by_output] % (BLOCK // 2) == 0
        if is_whole and tensor.size >= _FEWEST and tensor.dtype in (Type.FLOAT, Type.FLOAT16):
            matrix = found.setdefault((value, by_output), Matrix(value, by_output))
            (matrix.products if is_product else matrix.lookups).append(node)
    return list(found.values())


def read(m: Match, quantized: Quantized) -> ir.Value:
    """Restate the root, a product or a lookup, on quantized weights."""
    if kind(m.root) == "MatMul":
        return product(m, m.input(0), quantized)
    return lookup(m, m.input(1), quantized)


def product(m: Match, source: ir.Value, quantized: Quantized) -> ir.Value:
    outputs, blocks, size = weights.dims(quantized.codes)
    bits, block = quantized.bits, size * 8 // quantized.bits
    result = m.ms.MatMulNBits(
        source, *quantized[1:], K=blocks * block, N=outputs, bits=bits, block_size=block
    )
    return mended(m, [result])[0]


def lookup(m: Match, indices: ir.Value, quantized: Quantized) -> ir.Value:
    """The Reshape lets a product share the codes. The runtime folds it when it loads."""
    bits, codes, scales, zeros = quantized
    rows, blocks, size = weights.dims(codes)
    table = m.op.Reshape(codes, [rows, blocks * size])
    settings = {"block_size": size * 8 // bits, "bits": None if bits == 4 else bits}
    result = m.ms.GatherBlockQuantized(table, indices, scales, zeros, **settings)
    return mended(m, [result])[0]
