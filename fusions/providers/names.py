"""ONNX Runtime's provider names and their short forms."""

from fusions.errors import unknown

ACL = "ACLExecutionProvider"
CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
DML = "DmlExecutionProvider"
JS = "JsExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

FULL_NAMES = {"webgpu": WEBGPU, "cpu": CPU, "cuda": CUDA, "dml": DML, "acl": ACL, "js": JS}
_SPELLINGS = FULL_NAMES | {"wasm": CPU, "jsep": JS}
_SUFFIX = "ExecutionProvider"


def resolve(name: str) -> str:
    """Return the full name for a short one. Any full name is taken as it is."""
    stem = name.lower().removesuffix(_SUFFIX.lower())
    if stem in _SPELLINGS:
        return _SPELLINGS[stem]
    if stem and name.endswith(_SUFFIX):
        return name
    raise unknown("execution provider", name, _SPELLINGS)


def short(provider: str | None) -> str:
    return "unassigned" if provider is None else provider.removesuffix(_SUFFIX).lower()
