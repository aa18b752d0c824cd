"""Capture a provider's kernel table from the installed runtime."""

from importlib import metadata

import onnxruntime
from onnxruntime.capi import _pybind_state as runtime

from fusions.analysis.schemas import short_type
from fusions.errors import RunError
from fusions.providers.kernels import OPEN, Kernel, KernelTable
from fusions.providers.names import WEBGPU
from fusions.runtime.child import Child
from fusions.runtime.session import check_available


def capture(provider: str) -> KernelTable:
    with Child() as child:
        return child(_read_registry, provider)


def _read_registry(provider: str) -> KernelTable:
    check_available(provider)
    source = {"onnxruntime": onnxruntime.__version__}
    if provider == WEBGPU:
        source["onnxruntime-ep-webgpu"] = metadata.version("onnxruntime-ep-webgpu")
        definitions = runtime.get_registered_ep_kernel_defs(provider)
    else:
        definitions = [each for each in runtime.get_all_opkernel_def() if each.provider == provider]
    if not definitions:
        raise RunError(f"{provider} registers no kernels; it may compile whole graphs instead")
    kernels = (
        Kernel(
            each.domain,
            each.op_name,
            each.version_range[0],
            None if each.version_range[1] == OPEN else each.version_range[1],
            {
                name: frozenset(map(short_type, types))
                for name, types in each.type_constraints.items()
            },
        )
        for each in definitions
    )
    return KernelTable(provider, source, kernels)
