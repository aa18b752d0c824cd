"""Give the CPU its own copy of a constant, where a runtime cannot share one with the device."""

import onnx_ir as ir

from fusions.graph import constant, graphs, initializer, uses
from fusions.providers.placement import Placement
from fusions.providers.profile import Profile
from fusions.providers.target import Target
from fusions.rewrite.workspace import Workspace

_COPY = "/cpu"


def is_needed_copy(value: ir.Value, target: Target) -> bool:
    """Recognize a copy of an earlier run, which this run would make again."""
    return _COPY in (value.name or "") and bool(_unshared_sizes(target))


def _unshared_sizes(target: Target) -> dict[Profile, int]:
    """Return the profiles that cannot share a constant, each with the size from which."""
    own = (each for each in target.bystanders if target.provider in (None, each.provider))
    return {p: p.unshared_bytes for p in (*target.required, *own) if p.unshared_bytes is not None}


def separate_constants(workspace: Workspace) -> None:
    target = workspace.target
    if not (workspace.journal.steps or target.is_device):
        return
    for profile, least in _unshared_sizes(target).items():
        if workspace.exposure.stops(profile):
            continue
        placement = Placement(Target(profile, [profile]), workspace.facts)
        for graph in graphs(workspace.model.graph):
            for value in list(graph.initializers.values()):
                tensor = constant(value) if len(uses(value)) > 1 else None
                if tensor is not None and tensor.nbytes >= least:
                    _separate(workspace, placement, graph, value)


def _separate(workspace: Workspace, placement: Placement, graph: ir.Graph, value: ir.Value) -> None:
    readers = [use for use in uses(value) if use[0].graph is graph]
    on_host = [use for use in readers if not placement.reads_on_device(*use)]
    if 0 < len(on_host) < len(readers) and (tensor := constant(value)) is not None:
        copy = initializer(workspace.names.value(f"{value.name}{_COPY}"), tensor)
        graph.register_initializer(copy)
        for reader, index in on_host:
            reader.replace_input_with(index, copy)
