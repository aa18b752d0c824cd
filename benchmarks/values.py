"""Check that what is timed is right: each entry with its real weights, on the timed input."""

import dataclasses
import tempfile
from pathlib import Path

from latency import feeds_of

from fusions import files
from fusions.errors import RunError
from fusions.providers.names import CPU, WEBGPU
from fusions.runtime.compare import difference
from fusions.runtime.local import Local
from fusions.runtime.runner import Setup


def check(races):
    """Yield, for each race, how each entry departs from the first on the CPU. None is right.

    An entry that is wrong on WebGPU is tried on the CPU too: the adapter may be at fault.
    """
    for race in races:
        with tempfile.TemporaryDirectory() as folder, Local() as runner:
            paths = {label: _file(m, Path(folder, label)) for label, (m, _) in race.entries.items()}
            model, sizes = files.load(first := next(iter(paths.values()))), race.sizes["usual"]
            (wanted,) = runner.run(first, Setup(optimize=False), feeds_of(model, model, [sizes]))
            faults = {}
            for label, (_, setup) in race.entries.items():
                feeds = feeds_of(model, files.load(paths[label]), [sizes])
                for provider in dict.fromkeys((setup.provider, CPU)):
                    on = dataclasses.replace(setup, provider=provider)
                    fault = _fault(wanted, *runner.outcomes(paths[label], on, feeds))
                    faults.setdefault(label, {})[provider] = fault
                    if provider == WEBGPU and fault is None:
                        break
            yield {"race": race.name, "faults": faults}


def _file(model, path):
    if isinstance(model, Path):
        return model
    files.save(model, path)
    return path


def _fault(wanted, got):
    if isinstance(got, RunError):
        return str(got)
    return next(filter(None, (difference(wanted[name], got[name])[1] for name in wanted)), None)
