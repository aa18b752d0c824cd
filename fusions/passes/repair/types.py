"""The same operator in another type."""

from collections.abc import Callable

import onnx_ir as ir

from fusions.analysis.fact import Site
from fusions.graph import Type, operands, producer, sole_reader
from fusions.passes.repair.pieces import Outputs, first
from fusions.rewrite import Match

_ONLY_ON_CPU = dict.fromkeys((Type.FLOAT, Type.FLOAT16), Type.DOUBLE)
_ONLY_ON_CPU |= dict.fromkeys((Type.INT32, Type.UINT32, Type.INT8, Type.UINT8), Type.INT64)
_VARIANCE = ("Add", "Div", "ReduceMean", "ReduceSum", "Pow", "Mul")


def in_fp32(m: Match, node: Site) -> Outputs:
    return _retyped(m, node, Type.FLOAT, lambda value: m.cast(value, Type.FLOAT))


def on_cpu(m: Match, node: Site) -> Outputs:
    if not m.target.cpu_fallback or (wider := _ONLY_ON_CPU.get(node.dtype())) is None:
        return None
    if wider == Type.DOUBLE:
        failing = {each.profile.provider for each in m.repaired}
        spared = (each for each in m.target.bystanders if each.provider not in failing)
        if not all(each.cpu_has_double for each in (*m.target.required, *spared)):
            return None
    return _retyped(m, node, wider, lambda value: m.cast(value, wider))


def one_cast(m: Match, node: Site) -> Outputs:
    """The CPU goes to fp16 by way of fp32 in any case."""
    earlier = producer(node.node.inputs[0], "Cast")
    return None if earlier is None else m.cast(operands(earlier)[0], Type.FLOAT16)


def narrow_axis(m: Match, node: Site) -> Outputs:
    return m.copy(node.node, axis=m.cast(node.value("axis"), Type.INT32))


def chain_in_fp32(m: Match, node: Site) -> Outputs:
    def widened(value: ir.Value, is_squared: bool = False) -> ir.Value:
        step = producer(value, *_VARIANCE)
        if step is None or is_squared or sole_reader(value) is None or step.graph is not m.graph:
            return m.cast(value, Type.FLOAT)
        m.include(step)
        squares = step.op_type in ("Pow", "Mul")
        inputs = (
            widened(each, squares) if each and m.dtype(each) == Type.FLOAT16 else each
            for each in step.inputs
        )
        return m.copy(step, *inputs)

    return _retyped(m, node, Type.FLOAT, widened)


def one_type(m: Match, node: Site) -> Outputs:
    if not node.dtype().is_floating_point():
        return None
    return m.copy(node.node, first(node), m.cast(node.value("Y"), node.dtype()))


def _retyped(m: Match, node: Site, dtype: Type, convert: Callable[[ir.Value], ir.Value]) -> Outputs:
    """Change every argument that must have the type of the first."""
    signature, own = node.signature, node.dtype()
    if own == dtype:
        return None
    variable = signature.input(0)[1]
    inputs = (
        convert(value) if value and signature.input(index)[1] == variable else value
        for index, value in enumerate(node.node.inputs)
    )
    return [
        m.cast(value, own) if value.name and signature.output(index)[1] == variable else value
        for index, value in enumerate(m.copy_all(node.node, *inputs))
    ]
