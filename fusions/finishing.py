"""What every result gets after the last pass, whichever passes ran."""

from collections.abc import Collection

import onnx_ir as ir

from fusions.analysis.operators import ATTENTION
from fusions.analysis.schemas import signature_of
from fusions.errors import CheckError, ModelError
from fusions.pipeline import lower_attention
from fusions.providers.compatibility import oldest_runtime
from fusions.providers.loaders import loader_of
from fusions.providers.placement import OLDEST_RUNTIME
from fusions.providers.releases import Release
from fusions.rewrite import checks
from fusions.rewrite.own_constants import separate_constants
from fusions.rewrite.own_memory import protect_uploads
from fusions.rewrite.workspace import Workspace
from fusions.structure import check_arguments, put_in_order

_TYPES_FROM = {11: ("FLOAT4",), 12: ("FLOAT8E8",), 13: ("INT2", "UINT2"), 14: ("FLOAT6",)}
"""The element types that each IR version brought."""


class Interface(dict[tuple[str, str | None], tuple[object, ...]]):
    """How each input and output of a model is declared."""

    def __init__(self, model: ir.Model) -> None:
        fixed = model.ir_version < 4
        inputs = (value for value in model.graph.inputs if not (fixed and value.is_initializer()))
        for at, value in enumerate(inputs):
            self[f"input {at}", value.name] = value.type, value.shape, value.is_initializer()
        for at, value in enumerate(model.graph.outputs):
            self[f"output {at}", value.name] = value.type, value.shape

    def follow(self, model: ir.Model, names: Collection[str]) -> None:
        """Accept that these have changed."""
        self.update({key: now for key, now in Interface(model).items() if key[1] in names})


def make_runnable(workspace: Workspace) -> None:
    workspace.journal.limit = None
    workspace.refresh()
    if workspace.kinds[ATTENTION]:
        lower_attention(workspace)
    if workspace.kinds[ATTENTION]:
        raise CheckError("an attention that was recognized cannot be built for the target")
    workspace.model.opset_imports.pop(ATTENTION.partition(".")[0], None)
    _declare_types(workspace)


def finish(workspace: Workspace, interface: Interface) -> Release | None:
    """Return the oldest release that runs the result."""
    model = workspace.model
    make_runnable(workspace)
    checks.keep_jsep_stopped(workspace)
    checks.add(workspace)
    protect_uploads(workspace)
    separate_constants(workspace)
    try:
        put_in_order(model)
        check_arguments(model)
    except ModelError as error:
        raise CheckError(f"the passes left the model invalid: {error}") from error
    if Interface(model) != interface:
        raise CheckError("the passes changed the model's inputs or outputs")
    _lower_ir_version(workspace)
    workspace.placement.store()
    oldest = oldest_runtime(workspace.placement)
    model.metadata_props.pop(OLDEST_RUNTIME, None)
    if oldest is not None and (workspace.target.provider or workspace.target.runtimes):
        model.metadata_props[OLDEST_RUNTIME] = str(oldest)
    return oldest


def _declare_types(workspace: Workspace) -> None:
    """Other tools infer types with onnx, which stops at the runtime's own operators."""
    for node in workspace.positions:
        signature = signature_of(node, workspace.model)
        for value in node.outputs if signature and not signature.standard else ():
            is_inner = value.name and not value.is_graph_output()
            if is_inner and value.type is None and (dtype := workspace.facts[value].dtype):
                value.dtype = dtype


def _lower_ir_version(workspace: Workspace) -> None:
    """Exporters state the newest that their onnx knows, and old runtimes refuse the file for it."""
    model, target = workspace.model, workspace.target
    asked = target.fallbacks if target.runtimes else [*target.fallbacks, *target.bystanders]
    readable = [loader_of(each.release).ir_version for each in asked if each.release]
    if (
        not readable
        or model.ir_version <= min(readable)
        or not (target.provider or target.runtimes)
    ):
        return
    values = (value for node in workspace.positions for value in (*node.inputs, *node.outputs))
    types = {dtype.name for value in values if (dtype := workspace.facts[value].dtype)}
    needed = [v for v, new in _TYPES_FROM.items() if any(name.startswith(new) for name in types)]
    if model.ir_version <= max(_TYPES_FROM) and not any(
        n.device_configurations for n in workspace.positions
    ):
        model.ir_version = max([min(readable), *needed])
