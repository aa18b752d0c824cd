"""`fusions verify` and `fusions bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusions.cli import options as flags
from fusions.errors import CheckError, RunError


def verify(
    original: Annotated[Path, Argument()],
    other: Annotated[Path, Argument()],
    ep: flags.Ep = None,
    inputs: flags.Inputs = None,
    tolerance: Annotated[
        float | None, Option(help="The relative error allowed; by default it goes by type.")
    ] = None,
    enable_int64: flags.Int64 = False,
    graph_capture: flags.Capture = False,
) -> None:
    """Run the original on the CPU and the other model on a provider, and compare all outputs."""
    from fusions.report import terminal
    from fusions.runtime import verify as verification
    from fusions.runtime.feeds import read_feed

    with flags.progress("verifying"):
        verdict = verification.verify(
            original,
            other,
            ep,
            feeds=[read_feed(path) for path in inputs] if inputs else None,
            tolerance=tolerance,
            enable_int64=enable_int64,
            graph_capture=graph_capture,
        )
    if not verdict:
        raise CheckError(verdict.summary)
    terminal.show(terminal.plain(verdict.summary))


def bench(
    models: Annotated[list[Path], Argument(help="Models with the same inputs.")],
    ep: flags.Ep = None,
    dim: flags.Dim = None,
    inputs: flags.Inputs = None,
    rounds: Annotated[int, Option(min=2, help="Turns for each model, of three timed runs.")] = 10,
    enable_int64: flags.Int64 = False,
    graph_capture: flags.Capture = False,
) -> None:
    """Time models in turn on this machine, with key and value caches kept on the GPU.

    By default the batch is 1, with 128 tokens, or with 1 token on top of a cache of 64.
    """
    from fusions import files
    from fusions.providers.target import Target
    from fusions.report import terminal
    from fusions.runtime import bench as timing
    from fusions.runtime.child import Child
    from fusions.runtime.feeds import make_feed, read_feed
    from fusions.runtime.verify import setup_for

    setup = setup_for(Target.create(ep, enable_int64=enable_int64, graph_capture=graph_capture))
    model, *_ = map(files.load, models)
    sizes = timing.usual_sizes(model, flags.pairs("--dim", dim, int))
    feed = read_feed(inputs[0]) if inputs else make_feed(model, sizes)
    with flags.progress("timing"), Child() as child:
        entries = [(path, setup) for path in models]
        (outcomes,) = child(timing.race, entries, [feed], timing.caches(model), rounds)
    timings = []
    for path, outcome in zip(models, outcomes):
        if isinstance(outcome, RunError):
            raise RunError(f"{path} does not run: {outcome}")
        timings.append(outcome)
    rows = [
        (str(path), each.median, each.spread, timings[0].median / each.median, each.first)
        for path, each in zip(models, timings)
    ]
    terminal.show(terminal.table(("model", "median ms", "spread", "speed-up", "first ms"), rows))
