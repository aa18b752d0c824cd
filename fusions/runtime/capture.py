"""Read a provider's kernels, and what the loader accepts, from ONNX Runtime's Python package.

These functions are for a `Child` to call.
"""

import itertools
from collections import defaultdict
from importlib import metadata
from typing import Any

import onnx

from fusions.analysis.schemas import STANDARD_DOMAINS, described, short_type
from fusions.errors import RunError
from fusions.graph import MICROSOFT
from fusions.installed import onnxruntime
from fusions.providers.kernels import OPEN, Kernel, KernelTable
from fusions.providers.loaders import Loader
from fusions.providers.names import WEBGPU
from fusions.providers.releases import PLUGIN
from fusions.runtime.runner import Setup
from fusions.runtime.session import check_available, open_session


def kernel_table(provider: str) -> KernelTable:
    check_available(provider)
    source = {"onnxruntime": onnxruntime().__version__}
    if provider == WEBGPU:
        source[PLUGIN] = metadata.version(PLUGIN)
        definitions = _registry().get_registered_ep_kernel_defs(provider)
    else:
        definitions = [
            each for each in _registry().get_all_opkernel_def() if each.provider == provider
        ]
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


def loader() -> Loader:
    operators = {
        each.name: " ".join([str(each.max_input), str(each.max_output), *sorted(each.attributes)])
        for each in _registry().get_all_operator_schema()
        if each.domain == MICROSOFT
    }
    ir_version = next(n for n in itertools.count(8) if not _loads(n + 1, 13))
    return Loader(
        ir_version, next(n for n in itertools.count(13) if not _loads(8, n + 1)), operators
    )


def own_schemas() -> dict[str, list[dict[str, Any]]]:
    """Describe the operators that the runtime defines beyond the standard."""
    found = defaultdict(list)
    for each in sorted(_registry().get_all_operator_schema(), key=lambda each: each.since_version):
        standard = each.domain in STANDARD_DOMAINS and onnx.defs.has(
            each.name, each.since_version, each.domain
        )
        if each.domain in ("", MICROSOFT) and not standard:
            found[f"{each.domain}.{each.name}"].append(described(each))
    return dict(sorted(found.items()))


def _registry() -> Any:
    return onnxruntime().capi._pybind_state


def _loads(ir_version: int, opset: int) -> bool:
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["" : {opset}]>'
        "g (float x) => (float y) { y = Neg(x) }"
    )
    try:
        open_session(model.SerializeToString(), Setup())
    except Exception:  # The runtime's errors share no narrower base.
        return False
    return True
