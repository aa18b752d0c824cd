"""`optimize` and `explain`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack, overload

import onnx_ir as ir

from fusions import conventions, interop
from fusions.analysis.assumptions import axis_names
from fusions.files.folder import contents
from fusions.generation import no_padding
from fusions.interop import ModelLike, PathLike
from fusions.job import Job
from fusions.lossy import dtypes
from fusions.options import Options
from fusions.providers.placement import named_like
from fusions.report.data import Report
from fusions.results import FolderResult, Result


@overload
def optimize(
    model: PathLike, ep: str | None = None, *, verify: Any = False, **options: Unpack[Options]
) -> Any: ...
@overload
def optimize[M](
    model: M, ep: str | None = None, *, verify: Any = False, **options: Unpack[Options]
) -> Result[M]: ...
def optimize(
    model: Any, ep: str | None = None, *, verify: Any = False, **options: Unpack[Options]
) -> Any:
    """Rewrite a model for an execution provider. The caller's object is not changed.

    `model` is a path, an `onnx.ModelProto`, an onnx-ir model or a graphsurgeon graph, and gives a
    `Result`; or a folder, which gives a `FolderResult`. With `verify=True`, or a list of feeds,
    both models are run, and a difference is a `CheckError`.
    """
    if interop.is_folder(model):
        return optimize_folder(Path(model), None, ep, verify=verify, **options)
    job = Job(model, ep, options)
    workspace, report = job.run()
    if not job.target.cpu_fallback:
        job.require_no_fallback(report.after)
    feeds = None if isinstance(verify, bool) else verify
    if report.conversion and (verify or options.get("max_error") is not None):
        job.measure(workspace, report.conversion, feeds)
    elif verify:
        report.notes.append(job.verify(workspace, feeds))
    return Result(interop.like(model, workspace.model), report)


def optimize_folder(
    folder: Path,
    destination: Path | None,
    ep: str | None,
    *,
    verify: Any,
    **options: Unpack[Options],
) -> FolderResult:
    """`destination` is left out if it lies inside the folder."""
    names = contents(folder, destination).models
    shares, results = _shares(folder, names, options), {}
    variants = dtypes.variants(names, dtypes.parse(options.get("dtype", ())))
    for name, (source, dtype) in variants.items():
        share = shares[source] | Options(dtype=dtype.name)
        share["max_error"] = options.get("max_error") if dtype.is_lossy else None
        results[name] = optimize(folder / source, ep, verify=verify, **share)
    return FolderResult(
        folder, results, [n for n in names if n in variants and variants[n].source != n]
    )


def explain(
    model: ModelLike, ep: str | None = None, *, all_nodes: bool = False, **options: Unpack[Options]
) -> Any:
    """Return a `Report` on a model (`before`), and on what `optimize` would make of it (`after`).

    For a folder, return one for each model, by its path within the folder.
    """
    if not interop.is_folder(model):
        return Job(model, ep, options).run(all_nodes=all_nodes)[1]
    folder = Path(model)
    shares = _shares(folder, contents(folder).models, options)
    reports: dict[Path, Report] = {
        name: explain(folder / name, ep, all_nodes=all_nodes, **share)
        for name, share in shares.items()
    }
    return reports


def _shares(folder: Path, names: list[Path], options: Options) -> dict[Path, Options]:
    """Give each model the options that concern it. What concerns none is an error in all."""
    progress = options.get("progress", lambda _: None)
    shares = {name: options.copy() for name in names}
    for name, share in shares.items():
        share["progress"] = lambda step, name=name: progress(f"{os.fspath(name)}: {step}")  # type: ignore[misc]
    if any(options.get(key) for key in (*_CONCERNS, *_SUITS)):
        models = {name: interop.to_ir(folder / name) for name in names}
        for key, suits in _SUITS.items():
            suited = [name for name in names if suits(models[name])] or names
            for name in (each for each in names if each not in suited):
                shares[name].pop(key, None)  # type: ignore[misc]
        for key, concerns in _CONCERNS.items():
            given: dict[str, Any] = dict(options.get(key, {}))  # type: ignore[call-overload]
            users = {
                entry: [n for n in names if concerns(models[n], entry)] or names for entry in given
            }
            for name, share in shares.items():
                share[key] = {k: v for k, v in given.items() if name in users[k]}  # type: ignore[literal-required]
    return shares


_CONCERNS: dict[str, Callable[[ir.Model, str], bool]] = {
    "dims": lambda model, name: name in axis_names(model).values(),
    "input_shapes": lambda model, name: name in (value.name for value in model.graph.inputs),
    "assign": lambda model, glob: bool(named_like(model, glob)),
}
_SUITS: dict[str, Callable[[ir.Model], object]] = {
    "assume": no_padding.concerns,
    "last_token": conventions.logits,
}
