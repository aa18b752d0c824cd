"""The names by which Transformers.js and optimum know a model's inputs and outputs."""

import onnx_ir as ir

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"

ASSUMES, NO_PADDING = "fusions.assumes", "no-padding"
LAST_TOKEN, CAPACITY = "fusions.last_token", "fusions.cache_capacity"
"""The entries in a result's metadata that say how its contract differs from its original's."""


def caches(model: ir.Model) -> list[str]:
    """Name the key and value caches, which an application would keep on the device."""
    interface = (*model.graph.inputs, *model.graph.outputs)
    return [
        value.name
        for value in interface
        if value.name and value.name.startswith(("past", "present")) and _rank(value) == 4
    ]


def pasts(model: ir.Model) -> list[ir.Value]:
    """Return the caches of the model's own earlier tokens."""
    names = {name for name in caches(model) if "encoder" not in name}
    return [value for value in model.graph.inputs if value.name in names]


def masks(model: ir.Model) -> list[ir.Value]:
    return [v for v in model.graph.inputs if (v.name or "").endswith(MASK) and _rank(v) == 2]


def tokens(model: ir.Model, name: str) -> ir.Value | None:
    """Return the input of this name, if it has one number for each token."""
    return next((v for v in model.graph.inputs if v.name == name and _rank(v) == 2), None)


def logits(model: ir.Model) -> ir.Value | None:
    """Return the output that scores each word at each position."""
    return next((v for v in model.graph.outputs if v.name == LOGITS and _rank(v) == 3), None)


def is_unpadded(model: ir.Model) -> bool:
    return model.metadata_props.get(ASSUMES) == NO_PADDING


def _rank(value: ir.Value) -> int:
    return len(value.shape or ())
