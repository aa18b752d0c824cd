"""On which releases a model runs."""

from collections.abc import Iterator

import onnx_ir as ir

from fusions.analysis.facts import Facts
from fusions.analysis.schemas import signature_of
from fusions.graph import walk
from fusions.providers import names
from fusions.providers.exposure import Exposure
from fusions.providers.loaders import loaders
from fusions.providers.placement import Placement, becomes_initializer
from fusions.providers.profile import Profile
from fusions.providers.profiles import profile_of
from fusions.providers.releases import Release
from fusions.providers.target import Target


def oldest_runtime(placement: Placement) -> Release | None:
    """Return the release from which all load the model and run it, on its provider or the CPU.

    None if not even the newest does.
    """
    target, cpu, oldest = placement.target, profile_of(names.CPU), None
    nodes = forms(placement.facts)
    faulty = _faulty_releases(placement)
    for release in reversed(cpu.releases):
        device = (
            profile_of(target.provider).at(release)
            if target.is_browser and target.provider
            else None
        )
        if release in faulty or any(objections(placement, cpu.at(release), device, nodes)):
            break
        oldest = release
    return oldest


def objections(
    placement: Placement, cpu: Profile, device: Profile | None, nodes: list[ir.Node]
) -> Iterator[str]:
    """Say why a release does not load a model."""
    model, support = placement.facts.model, placement.support
    loader = loaders()[cpu.release] if cpu.release else None
    if loader and model.ir_version > loader.ir_version:
        yield f"it reads IR versions up to {loader.ir_version}, not {model.ir_version}"
    if loader and (opset := model.opset_imports.get("", 0)) > loader.opset:
        yield f"it reads opsets up to {loader.opset}, not {opset}"
    for node in nodes:
        known = signature_of(node, model) is not None and not becomes_initializer(node)
        elsewhere = placement.target.is_device and not placement.target.is_browser
        reason = support.objection(cpu, node) if known and not elsewhere else None
        on_device = device is not None and support.miss(device, node) is None
        if reason and (not on_device or support.unreadable(cpu, node)):
            yield f"{node.op_type}: {reason}"


def forms(facts: Facts) -> list[ir.Node]:
    """Return one node for each form that a kernel table tells apart."""

    def form(node: ir.Node) -> object:
        types = (facts[value].dtype for value in (*node.inputs, *node.outputs))
        return node.domain, node.op_type, len(node.inputs), *node.attributes, *types

    return list({form(node): node for node in walk(facts.model.graph)}.values())


def _faulty_releases(placement: Placement) -> set[Release]:
    """Return the old releases on which the CPU or the provider has a fault that later ones lack."""
    providers = dict.fromkeys(filter(None, (placement.target.provider, names.CPU)))
    old = [p.at(release) for p in map(profile_of, providers) for release in p.releases]
    target = placement.target
    everywhere = Target(
        target.main, old, adapter=target.adapter, binding_limit=target.binding_limit
    )
    exposure = Exposure(Placement(everywhere, placement.facts), only_mended=True)
    return {
        each.profile.release
        for node in walk(placement.facts.model.graph)
        for each in exposure.of(node)
        if each.profile.release and each.is_likely
    }
