"""`fusions explain` and `fusions passes`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusions.cli import options as flags


def explain(
    model: Annotated[Path, Argument(help="A model, or an export folder.")],
    ep: flags.Ep = None,
    runtime: flags.Runtime = None,
    all_nodes: Annotated[bool, Option("--all", help="List every node.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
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
    graph_capture: flags.Capture = False,
) -> None:
    """Say what falls back to the CPU and why, what is copied, and what almost fused.

    The provider is webgpu unless --ep or --kernels names another. No GPU is needed.
    """
    from fusions import api
    from fusions.options import Options
    from fusions.report import terminal, text

    options = flags.by_name(assign, dim, input_shape) | Options(
        runtime=runtime or (),
        assume=flags.names(assume),
        last_token=last_token,
        kernels=kernels,
        enable_int64=enable_int64,
        adapter=adapter,
        binding_limit=binding_limit,
        device_only=device_only,
        ignore_dim_names=ignore_dim_names,
        graph_capture=graph_capture,
    )
    ep = ep or (None if kernels else "webgpu")
    with flags.progress(model.name) as options["progress"]:
        found = api.explain(model, ep, all_nodes=all_nodes, **options)
    if not model.is_dir() and as_json:
        print(found.to_json(), end="")
    elif not model.is_dir():
        terminal.show(*text.explanation(found))
    elif as_json:
        print(
            json.dumps({name.as_posix(): each.to_data() for name, each in found.items()}, indent=1)
        )
    else:
        for name, each in found.items():
            terminal.show(
                terminal.plain(str(model / name), "bold underline"), *text.explanation(each), ""
            )


def passes(
    markdown: Annotated[bool, Option("--markdown", help="Print the pass reference.")] = False,
    examples: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Print the reference with examples from these golden cases."),
    ] = None,
) -> None:
    """List the passes in order, with their levels and allowlists."""
    from fusions.pipeline import Pipeline
    from fusions.report import reference, terminal

    if markdown or examples:
        shown = reference.examples_in(examples) if examples else {}
        print(reference.markdown(Pipeline().passes, shown), end="")
    else:
        rows = [(each.name, each.level, reference.allowlist(each)) for each in Pipeline().passes]
        terminal.show(terminal.table(("pass", "level", "allowlist"), rows))
