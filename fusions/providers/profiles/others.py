"""Providers that this project cannot run. What is said here comes from the runtime's source."""

from fusions.analysis.fact import Site
from fusions.analysis.operators import SKIP_NORMS
from fusions.graph import Type, producer
from fusions.providers import names
from fusions.providers.hazard import Answer, Catalogue, Device, any_of, differs
from fusions.providers.profile import Profile
from fusions.providers.profiles.common import HOST_INPUTS, HOST_OUTPUTS

cuda, dml, acl = Catalogue(), Catalogue(), Catalogue()


@cuda(*SKIP_NORMS)
@dml(*SKIP_NORMS)
@acl(*SKIP_NORMS)
def untried_skip_norm(node: Site, on: Device) -> Answer:
    """The runtime's own fusion takes only a sum of two tensors of one shape and of rank 3 that
    nothing else reads, so no other form is known to be right."""
    source, skip = node.shape("input"), node.shape("skip")
    if node.result("input_skip_bias_sum") or not len(source) == len(skip) == 3:
        return Answer.YES
    return any_of(*(differs(node, a, b) for a, b in zip(source, skip)))


@cuda(*SKIP_NORMS)
def fp16_skip_sums(node: Site, on: Device) -> bool:
    """Before May 2026 the kernel accumulates in fp16."""
    return node.dtype() == Type.FLOAT16


@cuda("LayerNormalization")
def fp16_skip_sums_on_load(node: Site, on: Device) -> bool:
    """The runtime fuses it with the Add before it, into a kernel that accumulates in fp16 before
    May 2026."""
    return node.dtype() == Type.FLOAT16 and producer(node.operand("X"), "Add") is not None


@dml("Gelu")
def standard_gelu(node: Site, on: Device) -> bool:
    """There is no kernel for the standard Gelu, so it would fall back to the CPU."""
    return True


def unknown(provider: str, hazards: Catalogue | None = None) -> Profile:
    return Profile(
        provider, hazards=hazards or (), host_inputs=HOST_INPUTS, host_outputs=HOST_OUTPUTS
    )


PROFILES = (
    unknown(names.CUDA, cuda),
    unknown(names.DML, dml),
    Profile(names.ACL, hazards=acl, has_own_memory=False),
)
