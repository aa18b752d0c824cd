"""What a user should know about a result, beyond its numbers."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from rich.filesize import decimal

from fusions import conventions
from fusions.analysis.assumptions import takes_cache_in_place
from fusions.graph import walk
from fusions.providers.compatibility import objections
from fusions.providers.exposure import Exposure
from fusions.providers.placement import Placement


def notes(placement: Placement, exposure: Exposure) -> Iterator[str]:
    target, model = placement.target, placement.facts.model
    if target.main is None:
        yield "No provider was named, so only Level 1 ran and the result is standard ONNX."
    elif not target.main.has_kernels:
        yield (
            f"There is no kernel table for {target.provider}: it is assumed to own the float "
            "operators, and only the fusions that ONNX Runtime allows it were applied. "
            "--kernels gives exact placement."
        )
    if (opset := model.opset_imports.get("", 0)) > onnx.defs.onnx_opset_version():
        yield f"Opset {opset} is newer than the installed onnx knows, so its nodes were left alone."
    for runtime in target.too_new:
        yield f"{runtime} is newer than any release that is known, so it is taken for the newest."
    nodes = list(walk(model.graph))
    for cpu in target.fallbacks if target.runtimes else ():
        if reason := next(objections(placement, cpu, target.main, nodes), None):
            yield f"ONNX Runtime {cpu.release} loads neither this model nor its result: {reason}."
    stops = {
        each.profile.title
        for node in nodes
        for each in (exposure.anywhere(node) if target.is_browser else ())
        if each.hazard.costly
        and not (each.hazard.silent or each.hazard.rare or each.hazard.releases.last)
    }
    for title in sorted(stops):
        yield f"It may stop with an error on {title}; --runtime makes one that does not."
    if conventions.is_unpadded(model):
        yield from _on_padding(model, is_checked=target.cpu_fallback)
    if target.adapter != "any":
        yield f"The result may be wrong on adapters other than {target.adapter}."
    if target.binding_limit is not None:
        yield f"The result may be wrong on adapters that bind less than {target.binding_limit} MiB."


def _on_padding(model: ir.Model, is_checked: bool) -> Iterator[str]:
    if is_checked:
        yield "It stops with an error on a padded input."
    else:
        yield "Without the CPU nothing checks that the inputs are unpadded."
    if conventions.CAPACITY in model.metadata_props:
        yield "Bind each cache's past and present to one buffer; position_ids say how full it is."
    elif takes_cache_in_place(model):
        yield "Each cache can be bound in place. A batch takes several tokens only on an empty one."


def growth(extra: int, gains: dict[str, int], annotated: bool) -> str:
    """Say what a result has for being larger than its original."""
    parts = [f"{decimal(size)} for {gain}" for gain, size in gains.items()]
    if annotated and extra > sum(gains.values()):
        parts.append(f"{decimal(extra - sum(gains.values()))} for recording each node's provider")
    return f"The result is {decimal(extra)} larger{': ' if parts else ''}{'; '.join(parts)}."
