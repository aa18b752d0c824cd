"""All that is known about one provider in one release."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from fusions.providers import history, names
from fusions.providers.hazard import Hazard, Limits
from fusions.providers.kernels import Kernel, KernelTable
from fusions.providers.releases import Release, Span


@dataclasses.dataclass(frozen=True)
class Costs:
    """What choices between right forms go by."""

    upload: int = 2
    readback: int = 3
    """In the units of `upload`."""
    long_attention: int | None = None
    """The number of scores for each head from which attention that is kept off its fastest
    kernel is slower than separate operators."""
    branching: int | None = None
    """The number of attentions from which a second form for one token gains more than its If
    costs."""


def _no_veto(node: ir.Node) -> str | None:
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    provider: str
    title: str = ""
    """What people call it."""
    release: Release | None = None
    """None for a provider of which no release has been captured."""
    table: KernelTable | None = None
    """A user's table, which takes the place of the shipped one."""
    hazards: Sequence[Hazard] = ()
    limits: Limits = dataclasses.field(default_factory=Limits)
    costs: Costs = dataclasses.field(default_factory=Costs)

    has_own_memory: bool = True
    in_browsers: bool = False
    host_inputs: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """The inputs that its kernels read from the CPU's memory."""
    host_outputs: frozenset[str] = frozenset()
    """The operators whose kernels write to the CPU's memory."""
    leaves_shape_arithmetic: bool = True
    """Whether the runtime keeps on the CPU what only continues the work of a Shape."""
    int64_ops: frozenset[str] = frozenset()
    """The operators that gain int64 under `enableInt64`."""
    widens_fp16: bool = False
    """Whether the runtime wraps its fp32 kernels in casts."""
    cpu_has_double: bool = True
    """Whether the CPU kernels in its package take float64."""
    uploads_in_order: bool = True
    """If not, an upload can overtake kernels that still use the same memory, and a form that needs
    none there is preferred even where the profile is only a bystander."""
    unshared_bytes: int | None = None
    """A model does not load if the CPU and the device read one constant of this size or more."""
    veto: Callable[[ir.Node], str | None] = _no_veto
    """Why it turns down a node for which it has a kernel."""

    revisions: Sequence[tuple[Span, Mapping[str, Any]]] = ()
    """Other values that the fields above have in some releases."""

    @property
    def releases(self) -> list[Release]:
        known = history.shipped(self.provider)
        return known.releases if known else []

    def at(self, release: Release) -> "Profile":
        """Return the profile of a release. One that was not captured gets the one before it."""
        return _at(self, max((r for r in self.releases if r <= release), default=self.releases[0]))

    def without(self, mended: Collection[str]) -> "Profile":
        """Return the profile of a build in which the hazards of these names are mended."""
        kept = [each for each in self.hazards if each.name not in mended]
        return self if len(kept) == len(self.hazards) else dataclasses.replace(self, hazards=kept)

    @property
    def has_kernels(self) -> bool:
        return self.table is not None or self.release is not None

    def kernels(self, domain: str, op: str) -> list[Kernel]:
        if self.table is not None:
            return self.table.by_op.get((domain, op), [])
        known = history.shipped(self.provider)
        return known.kernels(self.release, domain, op) if known and self.release else []

    def whole_table(self) -> KernelTable | None:
        known = history.shipped(self.provider)
        return self.table or (known.table(self.release) if known and self.release else None)

    def __str__(self) -> str:
        return f"{self.title or names.short(self.provider)} {self.release or ''}".strip()


@functools.cache
def _at(profile: Profile, release: Release) -> Profile:
    hazards = [each for each in profile.hazards if each.releases.covers(release)]
    changes: dict[str, Any] = {"release": release, "hazards": hazards}
    for span, revised in profile.revisions:
        changes |= revised if span.covers(release) else {}
    return dataclasses.replace(profile, **changes)
