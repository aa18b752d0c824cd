"""One module for each provider. Its kernels, by release, are in `../tables`."""

from fusions.providers.profile import Profile
from fusions.providers.profiles import cpu, jsep, others, webgpu

PROFILES = {
    each.provider: each for each in (cpu.PROFILE, jsep.PROFILE, webgpu.PROFILE, *others.PROFILES)
}


def profile_of(provider: str) -> Profile:
    """Return a provider's profile, for no release in particular."""
    return PROFILES.get(provider) or others.unknown(provider)
