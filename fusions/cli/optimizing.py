"""`fusions optimize`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fusions.cli import options as flags
from fusions.errors import OptionError

if TYPE_CHECKING:
    from fusions.report.data import Report


def optimize(
    source: Annotated[Path, Argument(help="A model, or an export folder.")],
    destination: Annotated[Path, Argument(help="Where the result goes. It may be the source.")],
    ep: flags.Ep = None,
    runtime: flags.Runtime = None,
    dtype: Annotated[
        str,
        Option(help="fp16, q8, q4, q8f16 or q4f16: smaller, not exact. A folder takes several."),
    ] = "fp32",
    no_calibration: Annotated[
        bool, Option("--no-calibration", help="Convert without running the model.")
    ] = False,
    max_error: Annotated[
        float | None, Option(help="Fail if --dtype costs more: KL for logits, else relative error.")
    ] = None,
    level: Annotated[int, Option(help="1 emits standard ONNX only; 2 needs --ep.")] = 2,
    only: Annotated[flags.Repeated, Option(metavar="PASS", help="Run only these.")] = None,
    skip: Annotated[flags.Repeated, Option(metavar="PASS", help="Leave these out.")] = None,
    assume: flags.Assume = None,
    last_token: flags.LastToken = False,
    assign: flags.Assign = None,
    dim: flags.Dim = None,
    input_shape: flags.InputShape = None,
    kernels: flags.Kernels = None,
    enable_int64: flags.Int64 = False,
    adapter: flags.Adapter = "any",
    binding_limit: flags.BindingLimit = None,
    device_only: flags.DeviceOnly = False,
    ignore_dim_names: flags.IgnoreNames = False,
    no_cpu_fallback: Annotated[
        bool, Option("--no-cpu-fallback", help="Fail unless no node is left on the CPU.")
    ] = False,
    graph_capture: flags.Capture = False,
    external_data: Annotated[
        bool, Option("--external-data", help="Write the weights to a file beside the model.")
    ] = False,
    verify: Annotated[
        bool, Option("--verify", help="Run both models, and write nothing if they differ.")
    ] = False,
    inputs: flags.Inputs = None,
    expect: Annotated[
        flags.Repeated, Option(metavar="OP=N", help="Fail unless the result has N of these.")
    ] = None,
    report: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Write a .json or .html report.")
    ] = None,
) -> None:
    """Fuse a model's nodes for a provider, and remove its CPU fallbacks."""
    from fusions import api
    from fusions.files.plan import Plan, check_model_name
    from fusions.options import Options
    from fusions.report import expectations, terminal, text
    from fusions.runtime.feeds import read_feed

    feeds = [read_feed(path) for path in inputs or ()]
    options = flags.by_name(assign, dim, input_shape) | Options(
        dtype=dtype,
        calibration=not no_calibration and (feeds or True),
        max_error=max_error,
        runtime=runtime or (),
        level=level,
        only=flags.names(only),
        skip=flags.names(skip),
        assume=flags.names(assume),
        last_token=last_token,
        kernels=kernels,
        enable_int64=enable_int64,
        adapter=adapter,
        binding_limit=binding_limit,
        device_only=device_only,
        ignore_dim_names=ignore_dim_names,
        cpu_fallback=not no_cpu_fallback,
        graph_capture=graph_capture,
    )
    counts = flags.pairs("--expect", expect, int)
    for path in report or ():
        if path.suffix not in (".json", ".html"):
            raise OptionError(f"--report writes .json or .html, not {path}")
    with flags.progress(source.name) as options["progress"]:
        if is_folder := source.is_dir():
            whole: Any = api.optimize_folder(
                source, destination, ep, verify=feeds or verify, **options
            )
            reports = {name: each.report for name, each in whole.results.items()}
        else:
            check_model_name(destination)
            whole = api.optimize(source, ep, verify=feeds or verify, **options)
            reports = {Path(): whole.report}
    expectations.require_counts(list(reports.values()), counts)
    plan = Plan(filter(None, (kernels, *(inputs or ()))))
    whole.add_to(plan, destination, external_data=external_data)
    for (name, found), path in itertools.product(reports.items(), report or ()):
        stem = ".".join((path.stem, *name.with_suffix("").parts)) if is_folder else path.stem
        plan.text(path.with_stem(stem), _rendered(found, path, (source / name).name))
    with flags.progress(f"writing {destination}"):
        written = plan.write()
    for name, found in reports.items():
        terminal.show(terminal.plain(f"Wrote {destination / name}", "bold"), *text.summary(found))
        files = written.get(destination / name)
        if files and files.data not in (None, files.usual_data):
            moved = f"{files.usual_data} is in use, so the weights are in {files.data}."
            terminal.show(terminal.plain(moved))


def _rendered(report: "Report", path: Path, title: str) -> str:
    from fusions.report.html import page

    return report.to_json() if path.suffix == ".json" else page(report, title)
