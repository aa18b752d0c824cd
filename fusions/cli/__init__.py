"""The `fusions` command. Each subcommand imports what it needs, so that `--help` is instant."""

import gc
import os
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from fusions.cli import inspecting, kernels, optimizing, running
from fusions.collector import patient_collector
from fusions.errors import FusionsError

INTERNAL_ERROR = 70

app = typer.Typer(
    help="Rewrite ONNX graphs for the ONNX Runtime execution provider that will run them.",
    epilog="Exit codes: 0 done; 1 a check failed; 2 bad input, options or output; "
    "3 a model could not be run; 70 a bug in fusions; 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fusions {metadata.version('fusions')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(optimizing.optimize)
app.command()(inspecting.explain)
app.command()(running.verify)
app.command()(running.bench)
app.command()(inspecting.passes)
app.add_typer(kernels.app, name="kernels")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So scratch files are removed.
    try:
        with patient_collector():
            app(prog_name="fusions")
    except FusionsError as error:
        _fail(f"error: {error}", error.exit_code)
    except Exception as error:
        if os.environ.get("FUSIONS_DEBUG"):
            raise
        _fail(f"internal error: {error!r}\nFUSIONS_DEBUG=1 shows where.", INTERNAL_ERROR)
    finally:
        gc.freeze()  # Spares the collector one last walk over the graph on the way out.


def _fail(message: str, code: int) -> None:
    from fusions.report.terminal import printable

    print(*map(printable, f"fusions: {message}".split("\n")), sep="\n", file=sys.stderr)
    sys.exit(code)
