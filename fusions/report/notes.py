"""What a user should know about a result, beyond its numbers."""

from collections.abc import Iterator

import onnx

from fusions.graph import walk
from fusions.providers import names
from fusions.providers.hazards import hazards
from fusions.providers.placement import Placement


def notes(placement: Placement) -> Iterator[str]:
    target, facts = placement.target, placement.facts
    if target.provider is None:
        yield "No provider was named, so only Level 1 ran and the result is standard ONNX."
    elif target.table is None:
        yield (
            f"There is no kernel table for {target.provider}: it is assumed to own the float "
            "operators, and only the fusions that ONNX Runtime allows it were applied. "
            "--kernels gives exact placement."
        )
    if (opset := facts.model.opset_imports.get("", 0)) > onnx.defs.onnx_opset_version():
        yield f"Opset {opset} is newer than the installed onnx knows, so its nodes were left alone."
    if target.provider == names.WEBGPU:
        faults = dict.fromkeys(
            f"{node.op_type}: {hazard.effect}"
            for node in walk(facts.model.graph)
            for hazard in hazards(node, names.JS, target, facts)
            if not hazard.silent
        )
        if faults:
            yield (
                "The result needs the native WebGPU backend (import 'onnxruntime-web/webgpu'). "
                f"JSEP, the default import, stops with an error. {' '.join(faults)} "
                "Use --ep js for that backend."
            )
    if target.adapter != "any":
        yield f"The result may be wrong on adapters other than {target.adapter}."
