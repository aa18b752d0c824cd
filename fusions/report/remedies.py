"""What a user can do about a fallback."""

from fusions.providers.support import Cause

_TRY = {
    Cause.NO_KERNEL: "`fusions optimize` restates it where that is exact and saves a copy",
    Cause.VERSION: "`fusions optimize` lowers the opset where every node allows it",
    Cause.TYPE: "`fusions optimize` changes the type where it can prove that no value changes",
    Cause.NEEDS_INT64: "`fusions optimize` narrows it where it can prove that no value changes",
    Cause.VETO: "`fusions optimize` restates it as MultiHeadAttention",
}
_OTHERWISE = {
    Cause.NO_KERNEL: "compute it outside the model, or with other operators",
    Cause.VERSION: "export at an opset that the kernel covers",
    Cause.TYPE: "export with a type that the kernel has",
    Cause.NEEDS_INT64: "export int32, or run with enableInt64 (which computes on 32 bits) and "
    "pass --enable-int64",
    Cause.VETO: "optimize the export from which it was fused",
    Cause.SHAPE_ARITHMETIC: "none is needed; fixing sizes with --dim removes it",
    Cause.INPUTS: "none is needed; inputs of type int32 would need no preparing",
    Cause.CHECK: "none is needed; it makes no copy",
    Cause.PINNED: "remove its `fusions.provider` entry, or the --assign that sets it",
}
_DYNAMIC_INT8 = frozenset(
    {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "MatMulIntegerToFloat"}
    | {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention"}
)


def remedy(op: str, cause: Cause, is_result: bool) -> str:
    """`is_result` marks a model on which `optimize` has already done what it can."""
    if op in _DYNAMIC_INT8:
        return "dynamic int8 quantization is for the CPU; `fusions optimize --dtype q8` restates it"
    if is_result or cause not in _TRY:
        return _OTHERWISE[cause]
    return f"{_TRY[cause]}; otherwise {_OTHERWISE[cause]}"
