"""`fusions verify` and `fusions bench`."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fusions.cli import options as flags
from fusions.errors import CheckError, RunError

if TYPE_CHECKING:
    from fusions.runtime.locate import Culprit


def verify(
    original: Annotated[Path, Argument(help="A model, or a folder.")],
    other: Annotated[Path, Argument()],
    ep: flags.Ep = None,
    runtime: flags.Runtime = None,
    browser: flags.Browser = False,
    serve: flags.Serve = False,
    inputs: flags.Inputs = None,
    tolerance: Annotated[
        float | None, Option(help="The relative error allowed; by default it goes by type.")
    ] = None,
    write_fault: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the node that the provider gets wrong, as a model."),
    ] = None,
    enable_int64: flags.Int64 = False,
    graph_capture: flags.Capture = False,
) -> None:
    """Run the original on the CPU and the other model on a provider, and compare all outputs."""
    from fusions.report import terminal
    from fusions.runtime import verify as verification
    from fusions.runtime.feeds import read_feed

    read = [original, other, *(inputs or ())]
    try:
        with flags.progress("verifying"):
            verdict = verification.verify(
                original,
                other,
                ep,
                feeds=[read_feed(path) for path in inputs] if inputs else None,
                tolerance=tolerance,
                runtime=runtime or (),
                browser=flags.invite if serve else browser,
                enable_int64=enable_int64,
                graph_capture=graph_capture,
            )
    except verification.BothWrong as error:
        _write(error.culprit, write_fault, read)
        raise
    _write(verdict.culprit, write_fault, read)
    if not verdict:
        raise CheckError(verdict.summary)
    terminal.show(*map(terminal.plain, verdict.summary.splitlines()))


def _write(culprit: "Culprit | None", path: Path | None, read: list[Path]) -> None:
    import numpy as np

    from fusions.files import Plan
    from fusions.report import terminal

    if culprit is None or path is None:
        return
    np.savez(arrays := io.BytesIO(), **culprit.feed)
    plan = Plan(read)
    plan.model(culprit.model, path)
    plan.content(path.with_suffix(".npz"), arrays.getvalue())
    plan.write()
    terminal.show(terminal.plain(f"Wrote {path}, and its inputs in {path.with_suffix('.npz')}."))


def bench(
    models: Annotated[list[Path], Argument(help="Models with the same inputs, or folders.")],
    ep: flags.Ep = None,
    runtime: flags.Runtime = None,
    browser: flags.Browser = False,
    serve: flags.Serve = False,
    dim: flags.Dim = None,
    inputs: flags.Inputs = None,
    rounds: Annotated[int, Option(min=2, help="Turns for each model, of three timed runs.")] = 10,
    enable_int64: flags.Int64 = False,
    graph_capture: flags.Capture = False,
) -> None:
    """Time models in turn on this machine, with key and value caches kept on the GPU.

    By default the batch is 1, with 128 tokens, or with 1 token on top of a cache of 64.
    """
    from fusions import conventions, files, interop
    from fusions.files.folder import counterparts
    from fusions.providers.target import Target
    from fusions.report import terminal
    from fusions.runtime import feeds
    from fusions.runtime.places import Wishes
    from fusions.runtime.runner import Entry

    ep = ep or ("webgpu" if browser or serve else None)
    options = {"enable_int64": enable_int64, "graph_capture": graph_capture}
    target = Target.create(ep, runtime=runtime or (), **options)  # type: ignore[arg-type]
    races = list(counterparts(*models).values()) if models[0].is_dir() else [tuple(models)]
    wishes = Wishes(target, flags.invite if serve else browser, interop.folders_of(*models))
    for runner, setup in wishes.places():
        title, rows = f"On {runner.describe(setup)}:", []
        for paths in races:
            model, *_ = loaded = list(map(files.load, paths))
            sizes = feeds.timed_sizes(model, flags.pairs("--dim", dim, int))
            feed = feeds.read_feed(inputs[0]) if inputs else feeds.make_feed(model, sizes)
            with flags.progress("timing"):
                entries = [
                    Entry(at, setup, [feeds.adapted(feed, m)]) for at, m in zip(paths, loaded)
                ]
                (outcomes,) = runner.race(entries, conventions.caches(model), rounds)
            timings = []
            for path, outcome in zip(paths, outcomes):
                if isinstance(outcome, RunError):
                    raise RunError(f"{path} does not run: {outcome}")
                timings.append(outcome)
                speedup = timings[0].median / outcome.median
                rows.append((str(path), outcome.median, outcome.spread, speedup, outcome.first))
        header = "model", "median ms", "spread", "speed-up", "first ms"
        terminal.show(terminal.plain(title), terminal.table(header, rows))
        runner.announce("\n".join([title, *(f"{r[0]}: {r[1]:.2f} ms, {r[3]:.2f}x" for r in rows)]))
