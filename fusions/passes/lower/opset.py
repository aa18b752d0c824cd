from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from fusions.analysis.schemas import signature, signature_of, type_name
from fusions.graph import Type, attribute, attributes, kind, subgraphs
from fusions.passes.repair.mending import mended
from fusions.providers.loaders import loaders
from fusions.providers.support import Cause
from fusions.rewrite import Editor, Match, Replacement, planner

FLOOR, CEILING = 21, 27
"""Between these, a new version of an operator only adds types, attributes or inputs; except that
pooling changed how `ceil_mode` rounds."""

_RENAMED = {"RMSNormalization": "SimplifiedLayerNormalization"}


@planner(moves=True)
def opset_lowering(editor: Editor) -> None:
    """Lower the opset towards 21, where the target's kernels stop before the model's opset and
    every node means the same in the older one."""
    if not FLOOR < editor.opset <= CEILING or editor.facts.model.functions:
        return
    nodes = list(editor.nodes())
    if not nodes or not editor.may_touch(nodes[0]):
        return
    for opset in (each for each in range(FLOOR, editor.opset) if _gains(editor, nodes, each)):
        blocker = next((node for node in nodes if not _means_the_same(editor, node, opset)), None)
        if blocker is not None:
            editor.refuse(blocker, f"it has no equal in opset {opset}, where others have kernels")
        elif editor.change_opset(opset, partial(_restate, opset=opset), _mend):
            return


def _gains(editor: Editor, nodes: list[ir.Node], opset: int) -> bool:
    """Return whether a release would load the model, or a node get a kernel, that does not now."""
    known = (loaders().get(each.release) for each in editor.target.fallbacks if each.release)
    if any(loader and opset <= loader.opset < editor.opset for loader in known):
        return True
    support = editor.placement.support
    return any(
        (miss := support.miss(profile, node))
        and miss.cause is Cause.VERSION
        and not support.miss(profile, node, opset)
        for profile in editor.target.devices
        for node in nodes
    )


def _means_the_same(editor: Editor, node: ir.Node, opset: int) -> bool:
    facts = editor.facts
    new, old = signature_of(node, facts.model), signature("", node.op_type, opset)
    if node.domain or (new is not None and old is not None and new.since == old.since):
        return True
    if kind(node) in _RENAMED:
        shape, scale = facts[node.inputs[0]].shape, facts[node.inputs[1]]
        same_type = scale.dtype == facts[node.inputs[0]].dtype
        return (
            same_type and shape is not None and scale.shape == shape[attribute(node, "axis", -1) :]
        )
    if new is None or old is None or old.standard is None or attribute(node, "ceil_mode"):
        return False
    added = (name for name in attributes(node) if name not in old.attributes)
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
    return len(node.inputs) <= old.most_inputs


def _restate(node: ir.Node, opset: int) -> Callable[[], None]:
    op_type, settings = node.op_type, dict(node.attributes)
    if not node.domain:
        old = signature("", node.op_type, opset)
        node.op_type = _RENAMED[op_type] if old is None else op_type
        for name in settings.keys() - old.attributes.keys() if old and old.standard else ():
            del node.attributes[name]

    def undo() -> None:
        node.op_type = op_type
        node.attributes.update(settings)

    return undo


def _mend(m: Match) -> Replacement:
    """Build the node again, so that the guards ask of it all that they ask of a new one."""
    m.shares = m.inherits = False
    return dict(zip(m.root.outputs, mended(m, m.copy_all(m.root))))
