"""Describe a model as its target would run it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.schemas import signature_of, type_name
from fusions.graph import Type, attribute, is_check, kind, label, operands, sole_reader, uses, walk
from fusions.providers import copies, names
from fusions.providers.exposure import Exposure
from fusions.providers.placement import FORMAT, Placement
from fusions.providers.support import HARMLESS, Cause, Miss
from fusions.report.data import Copy, Fallback, Finding, Node, Operator, Survey
from fusions.report.remedies import remedy

_TYPICAL_LENGTH = 64


def survey(placement: Placement, exposure: Exposure, *, is_result: bool = False) -> Survey:
    nodes = list(walk(placement.facts.model.graph))
    owners = Counter(filter(None, map(placement.owner, nodes)))
    is_result |= FORMAT in placement.facts.model.metadata_props
    return Survey(
        dict(sorted(Counter(node.op_type for node in nodes).items())),
        dict(owners.most_common()),
        _fallbacks(nodes, placement, is_result),
        _copies(placement) if placement.target.is_device else [],
        findings(_hazards(nodes, placement, exposure)),
    )


def _hazards(
    nodes: list[ir.Node], placement: Placement, exposure: Exposure
) -> Iterator[tuple[str, str, ir.Node]]:
    """Leave out what needs an unusual input, and other devices than the one that was asked for."""
    target = placement.target
    for node in nodes if target.provider else ():
        for each in exposure.of(node):
            if each.is_likely and each.profile in target.required:
                yield each.hazard.name, each.hazard.effect, node
            elif each.is_likely and target.is_browser:
                yield each.hazard.name, f"{each.hazard.effect} That is on {each.profile}.", node


def findings(found: Iterable[tuple[str, str, ir.Node | str]]) -> list[Finding]:
    groups = defaultdict(list)
    for name, reason, node in found:
        groups[name, reason].append(node if isinstance(node, str) else label(node))
    return [Finding(name, reason, nodes) for (name, reason), nodes in groups.items()]


def listing(placement: Placement) -> list[Node]:
    return [
        Node(**vars(_operator(node, placement)), name=label(node), owner=placement.owner(node))
        for node in walk(placement.facts.model.graph)
    ]


def _operator(node: ir.Node, placement: Placement) -> Operator:
    facts = placement.facts

    def types(values: Iterable[ir.Value]) -> str:
        found = (facts[value].dtype for value in values if value.name)
        return ", ".join(dict.fromkeys("?" if each is None else type_name(each) for each in found))

    signature = signature_of(node, facts.model)
    return Operator(
        node.op_type,
        node.domain or "ai.onnx",
        facts.model.opset_imports.get(node.domain),
        None if signature is None else signature.since,
        f"{types(operands(node))} -> {types(node.outputs)}",
    )


def _miss(node: ir.Node, placement: Placement) -> Miss | None:
    miss = placement.why_not(node) if placement.falls_back(node) else None
    if miss is not None and is_check(node):
        return Miss(Cause.CHECK, "it stops a run for which the rewrites were not proven")
    if (
        miss is None
        or miss.cause is Cause.PINNED
        or any(map(placement.is_on_device, operands(node)))
    ):
        return miss
    if node.outputs and placement.facts[node.outputs[0]].items is not None:
        return Miss(Cause.SHAPE_ARITHMETIC, "it computes a few sizes, which is cheapest on the CPU")
    if _gathers_inputs(node, placement):
        return Miss(Cause.INPUTS, "it prepares int64 inputs, which are on the CPU, for one upload")
    return miss


def _gathers_inputs(node: ir.Node, placement: Placement) -> bool:
    """Recognize the nodes with which `UploadGathering` begins."""
    cast: ir.Node | None = node
    while cast is not None and kind(cast) in ("Unsqueeze", "Concat", "Clip"):
        cast = sole_reader(cast.outputs[0])
    if cast is None or kind(cast) != "Cast" or attribute(cast, "to") != Type.INT32:
        return False
    parts = uses(cast.outputs[0])
    return all(kind(reader) in ("Split", "Slice", "Gather") and not slot for reader, slot in parts)


def _fallbacks(nodes: list[ir.Node], placement: Placement, is_result: bool) -> list[Fallback]:
    groups = defaultdict(list)
    for node in nodes if placement.target.provider is not None else ():
        if (miss := _miss(node, placement)) is not None:
            groups[_operator(node, placement), miss].append(label(node))
    found = [
        Fallback(
            **vars(operator),
            cause=str(cause),
            detail=detail,
            remedy=remedy(operator.op, cause, is_result),
            nodes=labels,
        )
        for (operator, (cause, detail)), labels in groups.items()
    ]
    return sorted(found, key=lambda each: (each.cause in HARMLESS, -len(each.nodes)))


def _copies(placement: Placement) -> list[Copy]:
    """Order the copies: a readback stalls the device, and then a larger one costs more."""

    def weight(copy: copies.Copy) -> tuple[int, int]:
        volume = dims.product(placement.facts[copy.value].shape or ())
        size = sum(c * _TYPICAL_LENGTH ** len(atoms) for atoms, c in dims.terms(volume).items())
        return list(copies.Direction).index(copy.direction), -size

    return [_copy(each, placement) for each in sorted(copies.copies(placement), key=weight)]


def _copy(copy: copies.Copy, placement: Placement) -> Copy:
    value, direction, readers = copy
    source, fact = value.producer(), placement.facts[value]
    node = source if direction is copies.Direction.UPLOAD and source else readers[0]
    if (miss := _miss(node, placement)) is not None:
        cause = f"{node.op_type} is on the CPU: {miss.detail}"
    elif direction is copies.Direction.READBACK:
        cause = f"{node.op_type} reads this input on the CPU"
    elif source is None:
        cause = f"it is an input that {names.short(placement.owner(node))} reads"
    else:
        cause = f"{node.op_type} leaves its result on the CPU"
    shape = "[?]" if fact.shape is None else str(list(fact.shape))
    graph = readers[0].graph
    return Copy(
        str(direction),
        value.name or "",
        f"{'?' if fact.dtype is None else type_name(fact.dtype)}{shape}",
        label(node),
        node.op_type,
        cause,
        direction is not copies.Direction.INPUT
        and all(kind(r) in ("Shape", "Size", "Reshape") and r.inputs[0] is value for r in readers),
        "" if graph is None or graph is placement.facts.model.graph else graph.name or "subgraph",
    )
