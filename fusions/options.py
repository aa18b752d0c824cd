"""The keyword arguments of the library, which are named after the command's flags."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from fusions.interop import PathLike
from fusions.pipeline import Pipeline, Progress


class TargetOptions(TypedDict, total=False):
    runtime: str | Sequence[str]
    kernels: PathLike | None
    enable_int64: bool
    adapter: str
    cpu_fallback: bool
    graph_capture: bool
    device_only: bool
    binding_limit: int | None


class Options(TargetOptions, total=False):
    level: int
    only: Collection[str]
    skip: Collection[str]
    pipeline: Pipeline
    assign: Mapping[str, str]
    dims: Mapping[str, int]
    input_shapes: Mapping[str, Sequence[int]]
    ignore_dim_names: bool
    assume: str | Collection[str]
    last_token: bool
    dtype: str | Sequence[str]
    calibration: Sequence[Mapping[str, Any]] | bool
    max_error: float | None
    progress: Progress
