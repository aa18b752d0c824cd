"""Build the nodes of a replacement. They join the graph only if the driver accepts it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.analysis.schemas import Signature, signature, type_name
from fusions.graph import MICROSOFT, Array, Type, label
from fusions.providers.placement import pin, set_pin
from fusions.rewrite.workspace import Workspace
from fusions.weights import Tensor

Input = ir.Value | Tensor | Array | Sequence[int] | float | None
"""Anything else than a value becomes a constant. A number takes the type of its fellows."""


class Refusal(Exception):
    """A near match that must not be rewritten. The message says why."""


class Emitter:
    """`emitter.Add(a, b)` builds a node and returns its first output."""

    def __init__(self, builder: "Builder", domain: str) -> None:
        self._builder, self._domain = builder, domain

    def __getattr__(self, name: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **named: self._builder.emit(
            name, *inputs, domain=self._domain, **named
        )[0]


class Builder:
    def __init__(self, workspace: Workspace, root: ir.Node) -> None:
        assert root.graph is not None
        self.workspace, self.root, self.graph = workspace, root, root.graph
        self.built: list[ir.Node] = []
        self._computed: dict[Hashable, ir.Node] = {}

    @property
    def op(self) -> Emitter:
        return Emitter(self, "")

    @property
    def ms(self) -> Emitter:
        return Emitter(self, MICROSOFT)

    def has(self, op_type: str) -> bool:
        """Return whether the model's opset has a standard operator."""
        found = signature("", op_type, self.workspace.opset)
        return found is not None and found.standard is not None

    def constant(
        self, content: Tensor | Array | Sequence[int] | float, dtype: Type | None = None
    ) -> ir.Value:
        if isinstance(content, np.ndarray | np.generic | Sequence | int | float):
            default = np.int64 if isinstance(content, Sequence | int) else None
            try:
                with np.errstate(over="ignore"):
                    content = ir.Tensor(np.asarray(content, dtype.numpy() if dtype else default))
            except OverflowError as error:
                raise Refusal(f"a constant does not fit its type: {error}") from error
        return self.workspace.constant(content, self.graph, f"{self._stem()}/const")

    def emit(
        self,
        op_type: str,
        *inputs: Input,
        domain: str = "",
        outputs: int | Sequence[bool] = 1,
        **named: Any,
    ) -> Sequence[ir.Value]:
        """Build a node, or find one that computes the same, and return its outputs.

        Each keyword becomes an input or an attribute, whichever it is in the model's opset.
        `outputs` is their number, or whether each is present.
        """
        found = signature(domain, op_type, self.workspace.model.opset_imports.get(domain, 1))
        if found is None and domain in ("", MICROSOFT):
            raise Refusal(f"opset {self.workspace.opset} has no {op_type}")
        slots = list(inputs)
        for name in [name for name in named if found and name in found.positions]:
            assert found is not None
            index = found.positions[name]
            slots += [None] * (index + 1 - len(slots))
            slots[index] = named.pop(name)
        while slots and slots[-1] is None:
            slots.pop()
        present = [True] * outputs if isinstance(outputs, int) else outputs
        node = ir.Node(
            domain,
            op_type,
            self._values(op_type, slots, found),
            [_attribute(name, given) for name, given in named.items() if given is not None],
            outputs=[ir.Value(name="?" if wanted else "") for wanted in present],
        )
        return self._adopt(node).outputs

    def copy(self, node: ir.Node, *inputs: Input, **changes: Any) -> ir.Value:
        """Build a node like `node`, with other first inputs or attributes."""
        return self.copy_all(node, *inputs, **changes)[0]

    def copy_all(self, node: ir.Node, *inputs: Input, **changes: Any) -> Sequence[ir.Value]:
        return self.emit(
            node.op_type,
            *inputs,
            *node.inputs[len(inputs) :],
            domain=node.domain,
            outputs=[bool(value.name) for value in node.outputs],
            **{**node.attributes.data, **changes},
        )

    def cast(self, value: ir.Value, dtype: Type) -> ir.Value:
        same = self.workspace.facts[value].dtype == dtype
        return value if same else self.op.Cast(value, to=int(dtype))

    def alias(self, value: ir.Value) -> ir.Value:
        """Build an Identity that nothing else shares, to give a value a second name."""
        return self._adopt(
            ir.Node("", "Identity", [value], outputs=[ir.Value(name="?")]), share=False
        ).outputs[0]

    def is_ready(self, value: ir.Value) -> bool:
        """Return whether a replacement may read an existing value."""
        return self.workspace.precedes(value, self.root)

    def name_built(self) -> None:
        names = self.workspace.names
        for node in self.built:
            node.name = names.node(f"{self._stem()}/{node.op_type}")
            for value in node.outputs:
                value.name = value.name and names.value(f"{node.name}_output")

    def needed_by(self, results: Sequence[ir.Value]) -> list[ir.Node]:
        """Return the built nodes that some results depend on."""
        needed, nodes = set(results), []
        for node in reversed(self.built):
            if not needed.isdisjoint(node.outputs):
                needed.update(filter(None, node.inputs))
                nodes.append(node)
        return nodes[::-1]

    def keep_only(self, results: Sequence[ir.Value]) -> None:
        kept = self.needed_by(results)
        for node in self.built:
            if node not in kept:
                node.resize_inputs(0)
        self.built = kept
        self._computed.clear()

    def _stem(self) -> str:
        """Return the scope in the root's name, so that names do not grow with each rewrite."""
        name = label(self.root)
        return name.rpartition("/")[0] or name

    def _values(
        self, op_type: str, slots: list[Input], found: Signature | None
    ) -> list[ir.Value | None]:
        facts = self.workspace.facts
        formals = [found.input(index)[1] if found else "" for index in range(len(slots))]
        bound = {f: facts[s].dtype for f, s in zip(formals, slots) if isinstance(s, ir.Value)}
        values: list[ir.Value | None] = []
        for formal, slot in zip(formals, slots):
            if slot is not None and not isinstance(slot, ir.Value):
                default = Type.FLOAT if isinstance(slot, float) else None
                is_number = isinstance(slot, int | float | Sequence)
                slot = self.constant(slot, bound.get(formal, default) if is_number else None)
            dtype = facts[slot].dtype
            if found and dtype and type_name(dtype) not in found.admits(formal):
                raise Refusal(
                    f"{op_type} takes no {type_name(dtype)} in opset {self.workspace.opset}"
                )
            values.append(slot)
        return values

    def _adopt(self, node: ir.Node, *, share: bool = True) -> ir.Node:
        if (owner := pin(self.root)) is not None:
            set_pin(node, owner)
        key = self.workspace.computation(node, self.graph) if share else None
        twin = self._computed.get(key)
        if twin is None and (twin := self.workspace.computed.get(key)) is not None:
            twin = twin if twin is self.root or self.is_ready(twin.outputs[0]) else None
        if twin is not None:
            node.resize_inputs(0)
            return twin
        if key is not None:
            self._computed[key] = node
        self.built.append(node)
        for value, fact in zip(node.outputs, self.workspace.facts.infer(node, self.graph)):
            self.workspace.facts[value] = fact
        return node


def _attribute(name: str, given: Any) -> ir.Attr:
    if isinstance(given, list | tuple) and all(isinstance(each, int) for each in given):
        return ir.AttrInt64s(name, given)  # onnx-ir takes a millisecond to find this out.
    return ir.convenience.convert_attribute(name, given)
