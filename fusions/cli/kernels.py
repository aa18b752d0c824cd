"""`fusions kernels`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from fusions.cli import options as flags
from fusions.errors import CheckError, OptionError, unknown

if TYPE_CHECKING:
    from fusions.providers.kernels import KernelTable

app = Typer(
    help="Show, capture and compare kernel tables, and probe the kernels.", no_args_is_help=True
)

Table = Annotated[
    str, Argument(help="A provider, a runtime as NAME@VERSION, a table file, or `onnx`.")
]
Source = Annotated[
    Path | None,
    Option(metavar="FILE", help="Where to find providers that have no table of their own."),
]


@app.command()
def show(
    table: Table,
    op: Annotated[str | None, Argument(help="One operator.")] = None,
    runtime: flags.Runtime = None,
    kernels: Source = None,
) -> None:
    """Show a table, or one operator in it."""
    from fusions.report import terminal

    found = _table(table, kernels, *(runtime or ())[:1], prefer_file=True)
    listed = [each for each in found.kernels if op is None or each.op.lower() == op.lower()]
    if op is not None and not listed:
        raise unknown("kernel", op, (each.op for each in found.kernels))
    rows = [
        (k.op, k.domain or "ai.onnx", k.versions, "; ".join(_spelt(k.to_json()["types"])))
        for k in listed
    ]
    source = ", ".join(f"{name} {version}" for name, version in found.source.items())
    terminal.show(terminal.plain(f"{found.provider} ({source})", "bold"))
    terminal.show(terminal.table(("operator", "domain", "versions", "types"), rows))


@app.command()
def faults(
    examples: Annotated[
        Path | None, Option(metavar="FOLDER", help="Link each fault to its model in this folder.")
    ] = None,
) -> None:
    """List the known faults of each provider, as Markdown."""
    from fusions.providers import listing
    from fusions.providers.profiles import PROFILES

    print(listing.markdown((each for each in PROFILES.values() if each.releases), examples), end="")


@app.command()
def capture(
    provider: Annotated[str, Argument(help="An installed provider.")],
    output: Annotated[Path | None, Argument(help="Standard output by default.")] = None,
    kernels: Annotated[
        Path | None, Option(metavar="FILE", help="Convert this document, and run nothing.")
    ] = None,
) -> None:
    """Capture a provider's table from the installed runtime, as JSON for --kernels."""
    from fusions.files import Plan
    from fusions.providers.names import resolve
    from fusions.runtime import capture as registry
    from fusions.runtime.child import Child

    if kernels:
        table = _table(provider, kernels, prefer_file=True)
    else:
        with Child() as child:
            table = child(registry.kernel_table, resolve(provider))
    if output is None:
        print(table.dumps(), end="")
    else:
        plan = Plan([kernels] if kernels else [])
        plan.text(output, table.dumps())
        plan.write()


@app.command()
def diff(
    table: Table,
    reference: Annotated[
        str | None, Argument(help="Another. By default the same provider.")
    ] = None,
    runtime: flags.Runtime = None,
    kernels: Source = None,
) -> None:
    """Show what the second table has and the first lacks.

    One --runtime applies to the first table, and a second one to the other.
    """
    from fusions.providers import diff as tables
    from fusions.report import terminal

    named = runtime or []
    if reference is None and not named:
        raise OptionError("name a second table, or a release with --runtime")
    first, second = (
        _table(table, kernels, *named[:1]),
        _table(reference or table, kernels, *named[1:2]),
    )
    found = tables.diff(first, second)
    for gap in tables.Gap:
        rows = [(each.op, each.detail) for each in found if each.gap is gap]
        terminal.show(terminal.table((f"{gap} ({len(rows)})", ""), rows), "")


@app.command()
def probe(
    ep: Annotated[str, Option(help="webgpu or js.")] = "webgpu",
    runtime: Annotated[
        str | None, Option(metavar="NAME@VERSION", help="A release to fetch and probe.")
    ] = None,
    browser: flags.Browser = False,
    serve: flags.Serve = False,
    adapter: flags.Adapter = "any",
    cases: Annotated[int, Option(min=1, help="How many models to generate.")] = 500,
    seed: Annotated[int, Option(help="Each seed gives other models.")] = 0,
    op: Annotated[flags.Repeated, Option(metavar="NAME,..", help="Only these operators.")] = None,
    optimize: Annotated[
        bool, Option("--optimize", help="Also run what `optimize` makes of each model.")
    ] = False,
    shrink: Annotated[bool, Option(help="Make the model of each new failure small.")] = True,
    seconds: Annotated[float | None, Option(min=1, help="Begin no case after this time.")] = None,
    jobs: Annotated[int, Option(min=1, help="How many runtimes to use at once.")] = 1,
    save: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write a model for each kind of failure.")
    ] = None,
) -> None:
    """Compare the provider with the CPU on generated one-operator models.

    The exit code is 1 if some failure is news: no known hazard explains it, or `optimize` leaves
    it in the result without a word.
    """
    from fusions.probe import campaign, listing
    from fusions.report import terminal

    if serve and jobs > 1:
        raise OptionError("--serve shows one page, so it takes no --jobs")
    where = flags.invite if serve else browser
    settings = cases, seed, flags.names(op), optimize, shrink, seconds
    with flags.progress("probe") as progress:
        found = campaign.probe(
            campaign.Plan(ep, runtime, where, adapter, *settings), jobs, progress
        )
    terminal.show(*listing.summary(found))
    if save is not None:
        listing.save(found, save)
    if news := sum(count for kind, count in found.failures.items() if kind.is_news):
        hint = "" if save else "; --save FOLDER writes a model of each kind"
        raise CheckError(f"{news} of the failures are not accounted for{hint}")


def _spelt(types: dict[str, list[str]]) -> list[str]:
    return [f"{name}: {', '.join(allowed)}" for name, allowed in types.items()]


def _table(
    name: str, source: Path | None, runtime: str | None = None, *, prefer_file: bool = False
) -> "KernelTable":
    from fusions.providers.diff import standard_table
    from fusions.providers.names import resolve
    from fusions.providers.table_files import read_table
    from fusions.providers.target import Target

    if name.lower() == "onnx":
        return standard_table()
    if "@" in name and not Path(name).exists():
        name, runtime = "webgpu", name
    elif Path(name).suffix:
        return read_table(Path(name))
    main = Target.create(name, runtime=runtime or ()).main
    table = main.whole_table() if main else None
    if source is not None and (prefer_file or table is None):
        return read_table(source, resolve(name))
    if table is None:
        raise OptionError(f"no table for {name} is shipped; give --kernels OperatorKernels.md")
    return table
