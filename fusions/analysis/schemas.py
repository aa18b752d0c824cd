"""Operator signatures, from the ONNX standard and from ONNX Runtime for its own operators."""

import dataclasses
import functools
import json
from importlib import resources
from typing import Any

import onnx
import onnx_ir as ir

from fusions.analysis.operators import OWN_DOMAIN
from fusions.graph import Type

STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview.training")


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
    attributes: dict[str, int]
    """The type of each."""
    required: tuple[str, ...]
    """The attributes that must be given."""
    optional: frozenset[int]
    """The inputs that may be left out."""
    fewest: tuple[int, int]
    """Inputs and outputs."""
    most_inputs: int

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
        return self._defaults.get(name)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        formals = self.standard.attributes if self.standard else {}
        given = {name: f.default_value for name, f in formals.items() if f.default_value.type}
        return {name: ir.serde.deserialize_attribute(each).value for name, each in given.items()}

    def fault_of(self, node: ir.Node) -> str | None:
        """Say what a node lacks, or has too much of."""
        inputs = node.inputs
        if len(inputs) > self.most_inputs or not node.outputs:
            return f"has {len(inputs)} inputs and {len(node.outputs)} outputs"
        for index in range(self.fewest[0]):
            if index not in self.optional and (index >= len(inputs) or inputs[index] is None):
                return f"lacks its input {self.input(index)[0]}"
        for name, given in node.attributes.data.items():
            if self.attributes.get(name, given.type) != given.type:
                return f"has a {given.type.name} for its attribute {name}"
            if (
                isinstance(given.value, bytes)
                and name in self.attributes
                and name != "value_string"
            ):
                return f"has bytes that are not UTF-8 for its attribute {name}"
        lacking = (name for name in self.required if name not in node.attributes.data)
        return next((f"lacks its attribute {name}" for name in lacking), None)

    @functools.cached_property
    def has_body(self) -> bool:
        """Whether a runtime without a kernel can expand the operator into others."""
        schema: Any = self.standard
        return schema is not None and (schema.has_function or schema.has_context_dependent_function)


@functools.cache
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
    if domain in STANDARD_DOMAINS and onnx.defs.has(op_type, opset, domain):
        schema = onnx.defs.get_schema(op_type, opset, domain)
        return _signature(described(schema), schema)
    if domain == OWN_DOMAIN:
        return _signature(_RECOGNIZED_ATTENTION, None) if op_type == "Attention" else None
    versions = _runtime_schemas().get(f"{domain}.{op_type}", ())
    candidates = [each for each in versions if each["since"] <= opset]
    return _signature(candidates[-1], None) if candidates else None


def signature_of(node: ir.Node, model: ir.Model) -> Signature | None:
    return signature(node.domain, node.op_type, model.opset_imports.get(node.domain, 1))


def described(schema: Any) -> dict[str, Any]:
    """Turn a schema of onnx's or of the runtime's into plain data."""

    def formal(each: Any) -> list[str]:
        return [each.name, each.type_str if hasattr(each, "type_str") else each.typeStr]

    return {
        "since": schema.since_version,
        "inputs": list(map(formal, schema.inputs)),
        "outputs": list(map(formal, schema.outputs)),
        "types": {
            each.type_param_str: sorted(map(short_type, each.allowed_type_strs))
            for each in schema.type_constraints
        },
        "attributes": {name: int(each.type) for name, each in sorted(schema.attributes.items())},
        "required": sorted(name for name, each in schema.attributes.items() if each.required),
        "optional": [i for i, each in enumerate(schema.inputs) if each.option.name == "Optional"],
        "fewest": [schema.min_input, schema.min_output],
        "most_inputs": schema.max_input,
    }


def _signature(data: dict[str, Any], standard: onnx.defs.OpSchema | None) -> Signature:
    return Signature(
        data["since"],
        tuple(map(tuple, data["inputs"])),
        tuple(map(tuple, data["outputs"])),
        {variable: frozenset(allowed) for variable, allowed in data["types"].items()},
        standard,
        data["attributes"],
        tuple(data["required"]),
        frozenset(data["optional"]),
        tuple(data["fewest"]),
        data["most_inputs"],
    )


@functools.cache
def _runtime_schemas() -> dict[str, list[dict[str, Any]]]:
    """They are shipped, so that a result does not depend on which runtime is installed."""
    found: dict[str, list[dict[str, Any]]] = json.loads(
        (resources.files(__package__) / "runtime_schemas.json").read_bytes()
    )
    return found


_FLOAT_INPUTS = ("query", "key", "value", "past_key", "past_value", "bias", "cos", "sin")
_RECOGNIZED_ATTENTION = {
    "since": 1,
    "inputs": [*((name, "T") for name in _FLOAT_INPUTS), ("rows", "I"), ("padding", "M")],
    "outputs": [(name, "T") for name in ("output", "present_key", "present_value")],
    "types": {"T": ["float", "float16"], "I": ["int64"], "M": ["bool", "int32", "int64"]},
    "attributes": {},
    "required": ["heads"],
    "optional": range(3, 10),
    "fewest": (3, 1),
    "most_inputs": 10,
}
