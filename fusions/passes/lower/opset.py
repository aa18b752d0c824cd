import onnx_ir as ir

from fusions.analysis.schemas import signature, signature_of, type_name
from fusions.graph import Type, attribute, attributes, kind, subgraphs, walk
from fusions.providers.support import Cause
from fusions.rewrite import Pass, Stage, Workspace, transform

FLOOR, CEILING = 21, 27
"""Between these, a new version of an operator only adds types, attributes or inputs; except that
pooling changed how `ceil_mode` rounds."""

_RENAMED = {"RMSNormalization": "SimplifiedLayerNormalization"}


@transform(stage=Stage.LOWER)
def opset_lowering(workspace: Workspace, this: Pass) -> bool:
    """Lower the opset to 21 where kernels stop before the model's and every node allows it."""
    model = workspace.model
    if not FLOOR < workspace.opset <= CEILING or model.functions:
        return False
    workspace.refresh()
    nodes, placement = list(walk(model.graph)), workspace.placement
    stranded = [node for node in nodes if _is_past_a_cliff(workspace, node)]
    if not stranded or not this.admits(workspace.target.provider):
        return False
    for opset in range(FLOOR, workspace.opset):
        blocker = next(
            (node for node in nodes if not _means_the_same(workspace, node, opset)), None
        )
        if blocker is None and any(placement.support.has_version(n, opset) for n in stranded):
            for node in nodes:
                _restate(node, opset)
            model.opset_imports[""] = opset
            return True
        if blocker is not None and opset == FLOOR:
            reason = f"it has no equal in opset {FLOOR}, where other operators have kernels"
            workspace.journal.refusals.setdefault(blocker, {})[this.name] = reason
    return False


def _is_past_a_cliff(workspace: Workspace, node: ir.Node) -> bool:
    provider = workspace.target.provider
    miss = provider and workspace.placement.support.miss(provider, node)
    return bool(miss and miss.cause is Cause.VERSION)


def _means_the_same(workspace: Workspace, node: ir.Node, opset: int) -> bool:
    new, old = signature_of(node, workspace.model), signature("", node.op_type, opset)
    if node.domain or (new is not None and old is not None and new.since == old.since):
        return True
    facts = workspace.facts
    if kind(node) in _RENAMED:
        shape, scale = facts[node.inputs[0]].shape, facts[node.inputs[1]]
        same_type = scale.dtype == facts[node.inputs[0]].dtype
        return (
            same_type and shape is not None and scale.shape == shape[attribute(node, "axis", -1) :]
        )
    if new is None or old is None or old.standard is None or attribute(node, "ceil_mode"):
        return False
    added = (name for name in attributes(node) if name not in old.standard.attributes)
    if any(attribute(node, name) != new.default(name) for name in added):
        return False
    arguments = [
        *((value, old.input(i)[1]) for i, value in enumerate(node.inputs) if value),
        *((value, old.output(i)[1]) for i, value in enumerate(node.outputs) if value.name),
    ]
    bound: dict[str, Type | None] = {}
    for value, formal in arguments:
        dtype = facts[value].dtype
        if dtype is None or type_name(dtype) not in old.admits(formal):
            return False
        # Control flow has one type variable for values of many types.
        if bound.setdefault(formal, dtype) != dtype and not subgraphs(node):
            return False
    return len(node.inputs) <= old.standard.max_input


def _restate(node: ir.Node, opset: int) -> None:
    if node.domain:
        return
    old = signature("", node.op_type, opset)
    if old is None:
        node.op_type = _RENAMED[node.op_type]
    elif old.standard is not None:
        for name in attributes(node).keys() - old.standard.attributes.keys():
            del node.attributes[name]
