"""`fusions explain` and `fusions passes`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusions.cli import options as flags


def explain(
    model: Annotated[Path, Argument()],
    ep: flags.Ep = None,
    all_nodes: Annotated[bool, Option("--all", help="List every node.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    assign: flags.Assign = None,
    dim: flags.Dim = None,
    input_shape: flags.InputShape = None,
    kernels: flags.Kernels = None,
    enable_int64: flags.Int64 = False,
    adapter: flags.Adapter = "any",
    graph_capture: flags.Capture = False,
) -> None:
    """Say what falls back to the CPU and why, what is copied, and what almost fused.

    The provider is webgpu unless --ep or --kernels names another. No GPU is needed.
    """
    from fusions import api
    from fusions.report import terminal, text

    options = flags.by_name(assign, dim, input_shape) | api.Options(
        kernels=kernels, enable_int64=enable_int64, adapter=adapter, graph_capture=graph_capture
    )
    ep = ep or (None if kernels else "webgpu")
    with flags.progress(model.name) as options["progress"]:
        report = api.explain(model, ep, all_nodes=all_nodes, **options)
    if as_json:
        print(report.to_json(), end="")
    else:
        terminal.show(*text.explanation(report))


def passes(
    markdown: Annotated[bool, Option("--markdown", help="Print the pass reference.")] = False,
) -> None:
    """List the passes in order, with their levels and allowlists."""
    from fusions.pipeline import Pipeline
    from fusions.report import reference, terminal

    if markdown:
        print(reference.markdown(Pipeline().passes), end="")
    else:
        rows = [(each.name, each.level, reference.allowlist(each)) for each in Pipeline().passes]
        terminal.show(terminal.table(("pass", "level", "allowlist"), rows))
