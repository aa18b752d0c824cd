"""Whether a provider has a kernel for a node, and if not, why not."""

import enum
from typing import NamedTuple

import onnx_ir as ir

from fusions.analysis import schemas
from fusions.analysis.facts import Facts
from fusions.analysis.operators import OWN_DOMAIN
from fusions.analysis.schemas import Signature, signature_of, type_name
from fusions.graph import FLOATS, MICROSOFT, Type, operands
from fusions.providers.kernels import Kernel
from fusions.providers.loaders import loader_of
from fusions.providers.names import short
from fusions.providers.profile import Profile


class Cause(enum.StrEnum):
    NO_KERNEL = "no kernel"
    VERSION = "version"
    TYPE = "type"
    NEEDS_INT64 = "needs enableInt64"
    VETO = "veto"
    SHAPE_ARITHMETIC = "shape arithmetic"
    INPUTS = "input preparation"
    CHECK = "run-time check"
    PINNED = "pinned"


HARMLESS = (Cause.SHAPE_ARITHMETIC, Cause.INPUTS, Cause.CHECK)


class Miss(NamedTuple):
    cause: Cause
    detail: str


Types = tuple[str | None, ...]


class Support:
    """Matches nodes against kernel tables by the runtime's rules."""

    def __init__(self, facts: Facts, *, enable_int64: bool) -> None:
        self._facts, self._enable_int64 = facts, enable_int64
        self._answers: dict[tuple[object, ...], Miss | None] = {}

    def miss(self, profile: Profile, node: ir.Node, opset: int | None = None) -> Miss | None:
        """Return None if the profile has a kernel for the node, in its own opset or in another."""
        signature = signature_of(node, self._facts.model)
        if opset is not None and not node.domain:
            signature = schemas.signature("", node.op_type, opset)
        if not profile.has_kernels or node.domain == OWN_DOMAIN:
            return self._assume(node, signature)
        if signature is None:
            return Miss(Cause.NO_KERNEL, "the operator, or its opset, is unknown")
        inputs = tuple(map(self._type, node.inputs))
        outputs = tuple([self._type(value if value.name else None) for value in node.outputs])
        key = profile, signature, inputs, outputs
        if key not in self._answers:
            self._answers[key] = self._match(profile, node, signature, inputs, outputs)
        if self._answers[key] is None and (reason := profile.veto(node)):
            return Miss(Cause.VETO, reason)
        return self._answers[key]

    def unreadable(self, cpu: Profile, node: ir.Node) -> str | None:
        """Say why a release of the runtime could not load a node for any provider."""
        if cpu.release is None or node.domain != MICROSOFT:
            return None
        return loader_of(cpu.release).objection(node)

    def objection(self, cpu: Profile, node: ir.Node) -> str | None:
        """Say why a release of the runtime could not load a node, or run it on the CPU."""
        if reason := self.unreadable(cpu, node):
            return reason
        miss, signature = self.miss(cpu, node), signature_of(node, self._facts.model)
        return None if miss is None or (signature and signature.has_body) else miss.detail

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
        self, profile: Profile, node: ir.Node, signature: Signature, inputs: Types, outputs: Types
    ) -> Miss | None:
        registered = profile.kernels(node.domain, node.op_type)
        if not registered:
            return Miss(Cause.NO_KERNEL, f"{short(profile.provider)} has none for {node.op_type}")
        kernels = [kernel for kernel in registered if kernel.covers(signature.since)]
        if not kernels:
            ranges = dict.fromkeys(
                k.versions if k.last else f"{k.versions} (matches only {k.first})"
                for k in registered
            )
            detail = f"version {signature.since} is outside the registered {', '.join(ranges)}"
            return Miss(Cause.VERSION, detail)
        bound = _bind(signature, inputs, outputs)
        if profile.widens_fp16:  # It also has the containers.
            widened = {name: "float" if each == "float16" else each for name, each in bound.items()}
            if "container" in bound.values() or any(not _lacks(k, widened) for k in kernels):
                return None
        lacking = min((_lacks(kernel, bound) for kernel in kernels), key=len)
        if lacking == {"int64"} and node.op_type in profile.int64_ops:
            if self._enable_int64:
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
