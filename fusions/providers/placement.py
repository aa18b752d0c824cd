"""Which provider owns each node, and how that is stored in a model."""

import fnmatch
import functools
from collections.abc import Mapping

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.schemas import signature_of
from fusions.errors import ModelError, OptionError
from fusions.graph import Type, constant, kind, metadata, operands, walk
from fusions.providers import names
from fusions.providers.support import Cause, Miss, Support
from fusions.providers.target import Target

PROVIDER = "fusions.provider"
PREDICTED = "fusions.predicted"
"""Repeats `PROVIDER` where we wrote that. An owner which differs from it was set by a user."""
FORMAT = "fusions.format"
FORMAT_VERSION = 2
OLDEST_RUNTIME = "fusions.oldest_runtime"

_SMALL = 100
_NO_CPU_KERNELS = frozenset({Type.FLOAT16, Type.BFLOAT16, Type.FLOAT8E4M3FN, Type.FLOAT8E5M2})


def pin(node: ir.Node) -> str | None:
    """Return the owner that a user gave a node."""
    entries = metadata(node)
    stated = entries.get(PROVIDER)
    if not stated or stated == entries.get(PREDICTED):
        return None
    return names.FULL_NAMES.get(stated.lower(), stated)


def becomes_initializer(node: ir.Node | None) -> bool:
    """Return whether the runtime takes a node for a constant, and so never places it."""
    return (
        node is not None and not node.inputs and node.op_type in ("Constant", "SparseInitializer")
    )


def _is_view_of_codes(node: ir.Node) -> bool:
    """Quantized weights that two kernels share are reshaped once, when the runtime loads them."""
    codes = constant(node.inputs[0]) if kind(node) == "Reshape" else None
    return codes is not None and codes.dtype == Type.UINT8 and all(map(constant, node.inputs))


def set_pin(node: ir.Node, provider: str) -> None:
    node.metadata_props[PROVIDER] = provider
    node.metadata_props.pop(PREDICTED, None)


def named_like(model: ir.Model, glob: str) -> list[ir.Node]:
    return [node for node in walk(model.graph) if fnmatch.fnmatchcase(node.name or "", glob)]


def assign(model: ir.Model, owners: Mapping[str, str]) -> None:
    """Pin the nodes whose names match each glob. A later glob wins."""
    stored = model.metadata_props.get(FORMAT, "1")
    if not stored.isdecimal() or int(stored) > FORMAT_VERSION:
        raise ModelError(f"the model's owners have format version {stored!r}; upgrade fusions")
    for glob, ep in owners.items():
        provider = names.resolve(ep)
        if not (nodes := named_like(model, glob)):
            raise OptionError(f"--assign {glob!r} matches the name of no node")
        for node in nodes:
            set_pin(node, provider)


class Placement:
    def __init__(self, target: Target, facts: Facts) -> None:
        self.target, self.facts = target, facts
        self.support = Support(facts, enable_int64=target.enable_int64)
        self._owners: dict[ir.Node, str | None] = {}
        self._host: set[ir.Value] = set()
        main = target.main
        self._applies_cpu_preference = bool(
            main and main.has_own_memory and main.has_kernels and main.leaves_shape_arithmetic
        )
        self._has_own_memory = functools.cache(
            lambda owner: owner is not None and target.profile_for(owner).has_own_memory
        )
        self.refresh()

    def refresh(self) -> None:
        """Forget all predictions. Those that depend on other nodes are made again, in order."""
        self._owners.clear()
        self._host.clear()
        if self._applies_cpu_preference:
            for node in walk(self.facts.model.graph):
                self.owner(node)

    def owner(self, node: ir.Node) -> str | None:
        if node not in self._owners:
            predicted = self.target.provider and (
                names.CPU if self._predict(node) else self.target.provider
            )
            self._owners[node] = pin(node) or predicted
        return self._owners[node]

    def forget(self, node: ir.Node) -> None:
        self._owners.pop(node, None)

    def on_device(self, node: ir.Node) -> bool:
        return self._has_own_memory(self.owner(node))

    def falls_back(self, node: ir.Node) -> bool:
        return self.owner(node) == names.CPU != self.target.provider

    def why_not(self, node: ir.Node) -> Miss | None:
        """Return why the target does not own a node."""
        if self.owner(node) == self.target.provider:
            return None
        return Miss(Cause.PINNED, "a user assigned it") if pin(node) else self._predict(node)

    def host_inputs(self, node: ir.Node) -> tuple[int, ...]:
        """Return the inputs that the device's kernel for a node reads from the CPU's memory."""
        return self.target.main.host_inputs.get(kind(node), ()) if self.target.main else ()

    def writes_to_host(self, node: ir.Node) -> bool:
        return self.target.main is not None and kind(node) in self.target.main.host_outputs

    def reads_on_device(self, node: ir.Node, index: int) -> bool:
        return self.on_device(node) and index not in self.host_inputs(node)

    def is_on_device(self, value: ir.Value) -> bool:
        """Return whether a node leaves this value in the device's memory."""
        node = value.producer()
        return node is not None and self.on_device(node) and not self.writes_to_host(node)

    def store(self) -> None:
        """Write every owner into its node's metadata."""
        model = self.facts.model
        for node in walk(model.graph):
            owner = self.owner(node)
            if owner is None:
                node.metadata_props.pop(PROVIDER, None)
                node.metadata_props.pop(PREDICTED, None)
                continue
            if pin(node):
                set_pin(node, owner)
            else:
                node.metadata_props.update({PROVIDER: owner, PREDICTED: owner})
            model.metadata_props[FORMAT] = str(FORMAT_VERSION)

    def _predict(self, node: ir.Node) -> Miss | None:
        main = self.target.main
        if main is None or main.provider == names.CPU or becomes_initializer(node):
            return None
        miss = None if _is_view_of_codes(node) else self.support.miss(main, node)
        if miss is not None and self.support.miss(self.target.profile_for(names.CPU), node):
            signature = signature_of(node, self.facts.model)
            if signature is not None and signature.has_body and self._is_float(node):
                return None  # The runtime expands it, and places the parts.
        if self._applies_cpu_preference:
            return self._prefer_cpu(node, miss)
        return miss

    def _is_float(self, node: ir.Node) -> bool:
        return all(self.facts[v].dtype in (Type.FLOAT, Type.FLOAT16) for v in operands(node))

    def _prefer_cpu(self, node: ir.Node, miss: Miss | None) -> Miss | None:
        """Keep on the CPU what only continues a computation that a Shape began there."""
        if not self._host.isdisjoint(node.inputs):
            inputs = ((index, value) for index, value in enumerate(node.inputs) if value)
            if miss is None and all(self._is_at_hand(node, *each) for each in inputs):
                miss = Miss(Cause.SHAPE_ARITHMETIC, "the runtime prefers the CPU for it")
            if miss is not None:
                self._host.update(node.outputs)
        if miss is None and self.writes_to_host(node):
            self._host.update(node.outputs)
        return miss

    def _is_at_hand(self, node: ir.Node, index: int, value: ir.Value) -> bool:
        if self.facts[value].dtype in _NO_CPU_KERNELS:
            return False
        if (tensor := constant(value)) is not None:
            return bool(tensor.size <= _SMALL)
        host_side = index in self.host_inputs(node)
        return value.is_graph_input() or (value in self._host and not host_side)
