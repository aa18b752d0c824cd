"""Operator signatures, from the ONNX standard and from ONNX Runtime for its own operators."""

import dataclasses
import functools
from collections import defaultdict
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi import _pybind_state as runtime

from fusions.graph import Type

_STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview.training")


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    since: int
    inputs: tuple[tuple[str, str], ...]
    """The name and the type (a variable or a literal) of each formal input."""
    outputs: tuple[tuple[str, str], ...]
    types: dict[str, frozenset[str]]
    """What each type variable admits, spelt as `type_name` does."""
    standard: onnx.defs.OpSchema | None
    """None for what only ONNX Runtime defines."""

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {name: index for index, (name, _) in enumerate(self.inputs)}

    def input(self, index: int) -> tuple[str, str]:
        return self.inputs[min(index, len(self.inputs) - 1)] if self.inputs else ("", "")

    def output(self, index: int) -> tuple[str, str]:
        return self.outputs[min(index, len(self.outputs) - 1)]

    def admits(self, formal: str) -> frozenset[str]:
        return self.types.get(formal) or frozenset({short_type(formal)})

    def default(self, name: str) -> Any:
        """Return an attribute's default value, if the standard gives it one."""
        formal = self.standard and self.standard.attributes.get(name)
        if not formal or not formal.default_value.type:
            return None
        return ir.serde.deserialize_attribute(formal.default_value).value

    def fault_of(self, node: ir.Node) -> str | None:
        """Say what a node lacks, or has too much of."""
        if self.standard is None:
            return None
        most, required, attributes, needed = self._demands
        if len(node.inputs) > most or not node.outputs:
            return f"has {len(node.inputs)} inputs and {len(node.outputs)} outputs"
        for index in required:
            if index >= len(node.inputs) or node.inputs[index] is None:
                return f"lacks its input {self.inputs[index][0]}"
        for name, given in node.attributes.data.items():
            if attributes.get(name, given.type) != given.type:
                return f"has a {given.type.name} for its attribute {name}"
            if isinstance(given.value, bytes) and name in attributes and name != "value_string":
                return f"has bytes that are not UTF-8 for its attribute {name}"
        return next((f"lacks its attribute {n}" for n in needed if n not in node.attributes), None)

    @functools.cached_property
    def _demands(self) -> tuple[int, list[int], dict[str, int], list[str]]:
        schema: Any = self.standard
        optional = onnx.defs.OpSchema.FormalParameterOption.Optional
        required = [
            i for i, f in enumerate(schema.inputs) if f.option != optional and i < schema.min_input
        ]
        types = {name: formal.type.value for name, formal in schema.attributes.items()}
        needed = [name for name, formal in schema.attributes.items() if formal.required]
        return schema.max_input, required, types, needed

    @functools.cached_property
    def has_body(self) -> bool:
        """Whether a runtime without a kernel can expand the operator into others."""
        schema: Any = self.standard
        return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def type_name(dtype: Type) -> str:
    return dtype.name.lower()


def short_type(spelling: str) -> str:
    """Turn "tensor(float)" into "float"; leave sequences and the like as they are."""
    return spelling[7:-1] if spelling.startswith("tensor(") else spelling


@functools.cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    """Return the operator's signature in an opset. None if it has none that we know."""
    if domain == "" and opset > onnx.defs.onnx_opset_version():
        return None
    if domain in _STANDARD_DOMAINS and onnx.defs.has(op_type, opset, domain):
        schema = onnx.defs.get_schema(op_type, opset, domain)
        return _convert(schema, "type_str", schema)
    versions = _runtime_schemas().get((domain, op_type), ())
    candidates = [each for each in versions if each.since_version <= opset]
    if not candidates:
        return None
    return _convert(max(candidates, key=lambda each: each.since_version), "typeStr", None)


def signature_of(node: ir.Node, model: ir.Model) -> Signature | None:
    return signature(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))


@functools.cache
def _runtime_schemas() -> defaultdict[tuple[str, str], list[Any]]:
    found = defaultdict(list)
    for schema in runtime.get_all_operator_schema():
        found[schema.domain, schema.name].append(schema)
    return found


def _convert(schema: Any, type_field: str, standard: onnx.defs.OpSchema | None) -> Signature:
    return Signature(
        schema.since_version,
        tuple((formal.name, getattr(formal, type_field)) for formal in schema.inputs),
        tuple((formal.name, getattr(formal, type_field)) for formal in schema.outputs),
        {
            each.type_param_str: frozenset(map(short_type, each.allowed_type_strs))
            for each in schema.type_constraints
        },
        standard,
    )
