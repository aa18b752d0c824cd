"""Find the nodes that compute the same thing."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir

from fusions import weights
from fusions.analysis.operators import COMMUTATIVE, QUANTIZERS, RANDOM
from fusions.graph import uses

# The runtime wants a quantizer of its own for each reader, and would copy them again.
_SINGULAR = RANDOM | QUANTIZERS | {"If", "Loop", "Scan", "SequenceMap"}
_FLOAT_TYPES = (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)


def is_repeatable(domain: str, op_type: str) -> bool:
    """Return whether two such nodes with equal inputs can stand for each other."""
    return not domain and op_type not in _SINGULAR


def settings(attributes: Mapping[str, ir.Attr]) -> dict[str, Hashable]:
    return {name: _content(each) for name, each in attributes.items()}


def alike(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, ir.Attr],
    present: Sequence[bool],
    but: ir.Node | None = None,
) -> Iterator[ir.Node]:
    """Yield every node of the standard domain with these inputs, attributes and outputs."""
    readers = min(map(uses, filter(None, inputs)), key=len, default=())
    orders = [tuple(inputs), tuple(inputs[::-1])] if op_type in COMMUTATIVE else [tuple(inputs)]
    for node, _ in readers:
        if (
            node is not but
            and node.op_type == op_type
            and node.inputs in orders
            and not node.domain
            and [value.name != "" for value in node.outputs] == list(present)
            and settings(node.attributes.data) == settings(attributes)
        ):
            yield node


def _content(attribute: ir.Attr) -> Hashable:
    if attribute.type is ir.AttributeType.TENSOR:
        return weights.identity(attribute.value)
    # The two zeros are equal as numbers, and no NaN is.
    found: Hashable = repr(attribute.value) if attribute.type in _FLOAT_TYPES else attribute.value
    return found
