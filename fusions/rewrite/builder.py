"""Build the nodes of a replacement. They join the graph only if the guards accept it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions import weights
from fusions.analysis.fact import Fact
from fusions.analysis.schemas import Signature, signature, type_name
from fusions.graph import MICROSOFT, Array, Type, detach, initializer, is_check
from fusions.providers.placement import pin, set_pin
from fusions.rewrite import twins
from fusions.rewrite.refusal import Refusal
from fusions.rewrite.workspace import Workspace
from fusions.weights import Tensor

Content = Tensor | Array | Sequence[int] | float
Input = ir.Value | Content | None
"""Anything else than a value becomes a constant. A number takes the type of its fellows."""

UNNAMED = "?"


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
        self._workspace, self.root, self.graph = workspace, root, root.graph
        self.built: list[ir.Node] = []
        self.new_constants: dict[tuple[ir.Graph, Hashable], ir.Value] = {}
        """By the graph that each will join, and its content."""
        self.shares = True
        """Whether an existing node that computes the same takes the place of a new one."""
        self.builds_check = False

    @property
    def op(self) -> Emitter:
        return Emitter(self, "")

    @property
    def ms(self) -> Emitter:
        return Emitter(self, MICROSOFT)

    @property
    def opset(self) -> int:
        return self._workspace.opset

    def has(self, op_type: str) -> bool:
        """Return whether the model's opset has a standard operator."""
        found = signature("", op_type, self.opset)
        return found is not None and found.standard is not None

    def constant(self, content: Content, dtype: Type | None = None) -> ir.Value:
        """Weights go to the main graph, where the branches of a merged model share them."""
        if isinstance(content, np.ndarray | np.generic | tuple | list | int | float):
            default = np.int64 if isinstance(content, tuple | list | int) else None
            with np.errstate(over="ignore"):
                content = np.asarray(content, dtype.numpy() if dtype else default)
        assert not isinstance(content, Sequence)
        is_weight = isinstance(content, weights.Streamed)
        key = self._workspace.model.graph if is_weight else self.graph, weights.identity(content)
        known = self._workspace.lookups.get(key)
        if known is not None and known.is_initializer():
            return known
        if key not in self.new_constants:
            tensor = ir.Tensor(content) if isinstance(content, np.ndarray) else content
            self.new_constants[key] = initializer(UNNAMED, tensor)
        return self.new_constants[key]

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
        found = signature(domain, op_type, self._workspace.model.opset_imports.get(domain, 1))
        if found is None and domain in ("", MICROSOFT):
            raise Refusal(f"opset {self.opset} has no {op_type}")
        slots, attributes = list(inputs), {}
        for name, given in named.items():
            if found is not None and name in found.positions:
                slots += [None] * (found.positions[name] + 1 - len(slots))
                slots[found.positions[name]] = given
            elif given is not None:
                attributes[name] = _attribute(name, given)
        while slots and slots[-1] is None:
            slots.pop()
        values = self._values(op_type, slots, found)
        present = [True] * outputs if isinstance(outputs, int) else outputs
        if self.shares and twins.is_repeatable(domain, op_type):
            for twin in twins.alike(op_type, values, attributes, present):
                if self._can_share(twin):
                    return twin.outputs
        results = [ir.Value(name=UNNAMED if wanted else "") for wanted in present]
        return self._adopt(ir.Node(domain, op_type, values, attributes, outputs=results)).outputs

    def copy(self, node: ir.Node, *inputs: Input, **changes: Any) -> ir.Value:
        """Build a node like `node`, with other first inputs or attributes."""
        return self.copy_all(node, *inputs, **changes)[0]

    def copy_all(self, node: ir.Node, *inputs: Input, **changes: Any) -> Sequence[ir.Value]:
        present = {"outputs": [bool(value.name) for value in node.outputs]}
        return self.emit(
            node.op_type,
            *inputs,
            *node.inputs[len(inputs) :],
            domain=node.domain,
            **{**present, **node.attributes.data, **changes},
        )

    def cast(self, value: ir.Value, dtype: Type) -> ir.Value:
        same = self._workspace.facts[value].dtype == dtype
        return value if same else self.op.Cast(value, to=int(dtype))

    def alias(self, value: ir.Value) -> ir.Value:
        """Build an Identity that nothing else shares, to give a value a second name."""
        node = ir.Node("", "Identity", [value], outputs=[ir.Value(name=UNNAMED)])
        return self._adopt(node).outputs[0]

    def vouch(self, value: ir.Value, shape: Sequence[Any]) -> ir.Value:
        """State the shape of a new value, which the rule knows and inference cannot tell."""
        facts = self._workspace.facts
        if value.producer() in self.built:
            fact = Fact(facts[value].dtype, tuple(shape))
            facts.forget([value])
            facts.refine(value, fact)
        return value

    def is_ready(self, value: ir.Value) -> bool:
        """Return whether a replacement may read an existing value."""
        return self._workspace.precedes(value, self.root)

    def needed_by(self, results: Sequence[ir.Value]) -> list[ir.Node]:
        """Return the built nodes that some results depend on, each after those that it reads."""
        built, ordered = set(self.built), dict[ir.Node, None]()

        def visit(value: ir.Value | None) -> None:
            node = value and value.producer()
            if node and node in built:
                built.remove(node)
                for each in node.inputs:
                    visit(each)
                ordered[node] = None

        for each in results:
            visit(each)
        return list(ordered)

    def keep_only(self, results: Sequence[ir.Value]) -> None:
        """Drop, without a trace, all that was built and that these results do not need."""
        if not self.built and not self.new_constants:
            return
        kept, workspace = self.needed_by(results), self._workspace
        for node in set(self.built).difference(kept):
            detach(node)
            workspace.facts.forget(node.outputs)
            workspace.placement.forget(node)
        self.built = kept
        read = {*results, *(value for node in kept for value in node.inputs)}
        for key in [key for key, value in self.new_constants.items() if value not in read]:
            workspace.facts.forget([self.new_constants.pop(key)])

    def _can_share(self, twin: ir.Node) -> bool:
        if twin.graph is None:
            return twin in self.built
        usable = twin is self.root or self.is_ready(twin.outputs[0])
        alike = twin.graph is self.graph and pin(twin) == pin(self.root)
        return usable and alike and (self.builds_check or not is_check(twin))

    def _values(
        self, op_type: str, slots: list[Input], found: Signature | None
    ) -> list[ir.Value | None]:
        facts = self._workspace.facts
        formals = [found.input(index)[1] if found else "" for index in range(len(slots))]
        bound = {f: facts[s].dtype for f, s in zip(formals, slots) if isinstance(s, ir.Value)}
        values: list[ir.Value | None] = []
        for formal, slot in zip(formals, slots):
            if slot is not None and not isinstance(slot, ir.Value):
                default = Type.FLOAT if isinstance(slot, float) else None
                is_number = isinstance(slot, int | float | tuple | list)
                slot = self.constant(slot, bound.get(formal, default) if is_number else None)
            dtype = facts[slot].dtype
            if found and dtype and type_name(dtype) not in found.admits(formal):
                raise Refusal(f"{op_type} takes no {type_name(dtype)} in opset {self.opset}")
            values.append(slot)
        return values

    def _adopt(self, node: ir.Node) -> ir.Node:
        if (owner := pin(self.root)) is not None:
            set_pin(node, owner)
        self.built.append(node)
        facts = self._workspace.facts
        for value, fact in zip(node.outputs, facts.infer(node, self.graph)):
            facts.refine(value, fact)
        return node


def _attribute(name: str, given: Any) -> ir.Attr:
    """onnx-ir takes a millisecond to find out the type of some of these."""
    if isinstance(given, ir.Attr):
        return given
    if isinstance(given, int):
        return ir.AttrInt64(name, int(given))
    if isinstance(given, list | tuple) and all(isinstance(each, int) for each in given):
        return ir.AttrInt64s(name, given)
    return ir.convenience.convert_attribute(name, given)
