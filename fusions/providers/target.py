"""The runtime that a model is being prepared for."""

import dataclasses
import functools
import os
from pathlib import Path

from fusions.errors import OptionError, unknown
from fusions.providers import names
from fusions.providers.kernels import KernelTable, shipped
from fusions.providers.table_files import read_table
from fusions.providers.traits import HOST_MEMORY

ADAPTERS = ("any", "nvidia", "apple")


@dataclasses.dataclass(frozen=True)
class Target:
    provider: str | None = None
    table: KernelTable | None = None
    enable_int64: bool = False
    adapter: str = "any"
    cpu_fallback: bool = True
    graph_capture: bool = False

    @classmethod
    def create(
        cls,
        ep: str | None,
        *,
        kernels: str | os.PathLike[str] | None = None,
        enable_int64: bool = False,
        adapter: str = "any",
        cpu_fallback: bool = True,
        graph_capture: bool = False,
    ) -> "Target":
        provider = None if ep is None else names.resolve(ep)
        table = provider and shipped(provider) if kernels is None else None
        if kernels is not None:
            table = read_table(Path(kernels), provider)
            provider = table.provider
        if adapter not in ADAPTERS:
            raise unknown("adapter", adapter, ADAPTERS)
        if provider != names.WEBGPU and (enable_int64 or graph_capture or adapter != "any"):
            raise OptionError("--enable-int64, --adapter and --graph-capture need --ep webgpu")
        if not cpu_fallback and (not table or provider == names.CPU):
            raise OptionError("--no-cpu-fallback needs a device provider that has a kernel table")
        return cls(
            provider,
            table or None,
            enable_int64 or graph_capture,  # The runtime turns it on for graph capture.
            adapter,
            cpu_fallback and not graph_capture,
            graph_capture,
        )

    def table_for(self, provider: str) -> KernelTable | None:
        return self.table if provider == self.provider else shipped(provider)

    @functools.cached_property
    def is_device(self) -> bool:
        return self.provider not in HOST_MEMORY
