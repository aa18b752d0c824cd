"""Whether a provider has a kernel for a node, and if not, why not."""

import enum
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import schemas
from fusions.analysis.facts import Facts
from fusions.analysis.schemas import Signature, signature_of, type_name
from fusions.graph import FLOATS, Type, operands
from fusions.providers import traits
from fusions.providers.kernels import Kernel, KernelTable
from fusions.providers.names import CPU, WEBGPU, short
from fusions.providers.target import Target


class Cause(enum.StrEnum):
    NO_KERNEL = "no kernel"
    VERSION = "version"
    TYPE = "type"
    NEEDS_INT64 = "needs enableInt64"
    VETO = "veto"
    SHAPE_ARITHMETIC = "shape arithmetic"
    INPUTS = "input preparation"
    PINNED = "pinned"


HARMLESS = (Cause.SHAPE_ARITHMETIC, Cause.INPUTS)


class Miss(NamedTuple):
    cause: Cause
    detail: str


Types = tuple[str | None, ...]


class Support:
    """Matches nodes against kernel tables by the runtime's rules."""

    def __init__(self, target: Target, facts: Facts) -> None:
        self._target, self._facts = target, facts
        self._answers: dict[tuple[object, ...], Miss | None] = {}

    def miss(self, provider: str, node: ir.Node) -> Miss | None:
        """Return None if the provider can run the node."""
        signature = signature_of(node, self._facts.model)
        table = self._target.table_for(provider)
        if table is None:
            return self._assume(node, signature)
        if signature is None:
            return Miss(Cause.NO_KERNEL, "the operator, or its opset, is unknown")
        inputs = tuple(map(self._type, node.inputs))
        outputs = tuple(self._type(value if value.name else None) for value in node.outputs)
        key = provider, signature, inputs, outputs
        if key not in self._answers:
            self._answers[key] = self._match(table, node, signature, inputs, outputs)
        if self._answers[key] is None and (reason := traits.veto(provider, node)):
            return Miss(Cause.VETO, reason)
        return self._answers[key]

    def has_version(self, node: ir.Node, opset: int) -> bool:
        """Return whether the target has a kernel for what a node would be in another opset."""
        table, old = self._target.table, schemas.signature(node.domain, node.op_type, opset)
        kernels = table.by_op.get((node.domain, node.op_type), []) if table else []
        return old is not None and any(kernel.covers(old.since) for kernel in kernels)

    def runs_on_cpu(self, node: ir.Node) -> bool:
        signature = signature_of(node, self._facts.model)
        return self.miss(CPU, node) is None or (signature is not None and signature.has_body)

    def _type(self, value: ir.Value | None) -> str | None:
        """Name a value's type: None if it is absent, and "" if it is unknown."""
        if value is None:
            return None
        fact = self._facts[value]
        if fact.dtype is None:
            return "" if fact.container is None else "container"
        return type_name(fact.dtype)

    def _assume(self, node: ir.Node, signature: Signature | None) -> Miss | None:
        dtypes = {self._facts[value].dtype for value in (*operands(node), *node.outputs)}
        if signature is not None and dtypes & (FLOATS - {Type.DOUBLE}):
            return None
        return Miss(Cause.TYPE, "with no kernel table, only float operators are taken to have one")

    def _match(
        self, table: KernelTable, node: ir.Node, signature: Signature, inputs: Types, outputs: Types
    ) -> Miss | None:
        registered = table.by_op.get((node.domain, node.op_type))
        if not registered:
            return Miss(Cause.NO_KERNEL, f"{short(table.provider)} has none for {node.op_type}")
        kernels = [kernel for kernel in registered if kernel.covers(signature.since)]
        if not kernels:
            ranges = dict.fromkeys(
                k.versions if k.last else f"{k.versions} (matches only {k.first})"
                for k in registered
            )
            detail = f"version {signature.since} is outside the registered {', '.join(ranges)}"
            return Miss(Cause.VERSION, detail)
        bound = _bind(signature, inputs, outputs)
        if table.provider == CPU:  # It computes fp16 through casts, and has the containers.
            widened = {name: "float" if each == "float16" else each for name, each in bound.items()}
            if "container" in bound.values() or any(not _lacks(k, widened) for k in kernels):
                return None
        lacking = min((_lacks(kernel, bound) for kernel in kernels), key=len)
        if lacking == {"int64"} and table.provider == WEBGPU and node.op_type in traits.INT64_OPS:
            if self._target.enable_int64:
                return None
            return Miss(Cause.NEEDS_INT64, "the kernel takes int64 only under enableInt64")
        if lacking:
            return Miss(Cause.TYPE, f"the kernel lacks {' and '.join(sorted(lacking))}")
        return None


def _bind(signature: Signature, inputs: Types, outputs: Types) -> dict[str, str]:
    """Give each type variable and argument name the type of its first present argument."""
    bound: dict[str, str] = {}
    for types, formal in ((inputs, signature.input), (outputs, signature.output)):
        for index, each in enumerate(types):
            if each:
                for name in formal(index):
                    if name in signature.types and name != formal(index)[1]:
                        continue
                    bound.setdefault(name, each)
    return bound


def _lacks(kernel: Kernel, bound: dict[str, str]) -> set[str]:
    return {
        bound[name]
        for name, allowed in kernel.types.items()
        if name in bound and bound[name] not in allowed
    }
