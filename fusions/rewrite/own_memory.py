"""Give an upload memory of its own, by keeping its shape from the runtime's planner."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.errors import CheckError
from fusions.graph import CHECK, Type, label, producer
from fusions.providers import overtaking
from fusions.rewrite import checks
from fusions.rewrite.edit import install
from fusions.rewrite.lengths import shape_of
from fusions.rewrite.match import Match
from fusions.rewrite.refusal import Refusal
from fusions.rewrite.workspace import Workspace

_OWN_NAME = "fusions_upload"
_STOPS = "on JSEP an upload could overwrite another tensor; --ep js makes a result that runs there"


def protect_uploads(workspace: Workspace) -> None:
    """A model that no pass changed is left as it is, unless it must run where uploads overtake."""
    is_required = not workspace.target.uploads_in_order
    if not (workspace.journal.steps or is_required):
        return
    workspace.exposure.forget()
    exposed = overtaking.exposed_uploads(workspace.placement, workspace.exposure).values()
    exposed_now = [each for each in exposed if not _is_hidden(each.value)]
    fixed = [each for each in exposed_now if _free_axis(workspace, each.value) is None]
    held = [each.value for each in fixed if workspace.placement.is_on_device(each.value)]
    held = [value for value in held if value.graph is workspace.model.graph]
    if held and not is_required and workspace.opset >= 10:
        checks.stop_jsep(workspace, held[0], _STOPS)  # A detour over the CPU would cost two copies.
        return
    for each in exposed_now:
        if (axis := _free_axis(workspace, each.value)) is None:
            for graph in dict.fromkeys(reader.graph for reader in each.readers):
                readers = [reader for reader in each.readers if reader.graph is graph]
                _pass_through_host(workspace, each.value, readers)
        else:
            _rename(workspace, each.value, axis)


def _is_hidden(value: ir.Value) -> bool:
    names = (str(dim) for dim in value.shape or ())
    return producer(value, "Compress") is not None or any(_OWN_NAME in name for name in names)


def _free_axis(workspace: Workspace, value: ir.Value) -> int | None:
    """Find an axis that we may name, and whose length the runtime cannot work out."""
    if value.producer() is None or value.is_graph_output():
        return None
    if overtaking.may_go_wide(value, workspace.facts[value]):
        return None
    lengths = enumerate(workspace.facts[value].shape or ())
    free = (at for at, n in lengths if any(not leaf.is_inner for leaf in dims.leaves(n)))
    return next(free, None)


def _rename(workspace: Workspace, value: ir.Value, axis: int) -> None:
    fact, name = workspace.facts[value], f"{_OWN_NAME}:{value.name}"
    value.type = ir.TensorType(fact.dtype) if fact.dtype else value.type
    value.shape = ir.Shape([name if at == axis else None for at in range(len(fact.shape or ()))])


def _pass_through_host(workspace: Workspace, value: ir.Value, readers: list[ir.Node]) -> None:
    """Only the CPU has Compress, and the length of its result is not known beforehand."""
    first = min(readers, key=workspace.positions.__getitem__)
    m, shape = Match(workspace, first), workspace.facts[value].shape
    m.shares = first.op_type != "Shape"  # That one will read the copy.
    try:
        kept, axis = _all_true(m, value, shape)
        copy = m.op.Compress(value, kept, axis=axis)
        copy = copy if shape else m.op.Reshape(copy, _lengths(m, value))
    except Refusal as reason:
        raise CheckError(f"{value.name!r} cannot be uploaded safely on JSEP: {reason}") from reason
    m.keep_only([copy])
    for node in (node for node in m.built if node.op_type != "Compress"):
        node.name = f"{CHECK}/{node.op_type}"  # No later run folds it.
    install(workspace, m, first)
    for reader in (each for each in readers if each is not copy.producer()):
        for index in (at for at, each in enumerate(reader.inputs) if each is value):
            reader.replace_input_with(index, copy)
    workspace.journal.repairs.append((overtaking.NAME, overtaking.EFFECT, label(first)))


def _all_true(m: Match, value: ir.Value, shape: dims.Shape | None) -> tuple[ir.Value, int | None]:
    """Return a condition that keeps everything, and its axis."""
    if fixed := [(n, at) for at, n in enumerate(shape or ()) if isinstance(n, int) and n]:
        length, axis = min(fixed)
        if length <= 64:
            return m.constant(np.ones(length, bool)), axis
    lengths = _lengths(m, value)
    count = m.op.Gather(lengths, [0]) if shape else m.op.ReduceProd(lengths)
    count = lengths if len(shape or ()) == 1 else count
    ones = m.op.ConstantOfShape(count, value=ir.tensor([True], Type.BOOL))
    return ones, 0 if shape else None


def _lengths(m: Match, value: ir.Value) -> ir.Value:
    return shape_of(m, value) if m.fact(value).dtype else m.op.Shape(value)
