"""Time results side by side. `pack` prepares a folder here; `time` needs only that folder."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from fusions import files
from fusions.conventions import caches
from fusions.errors import RunError
from fusions.files import gaps
from fusions.files.writer import external_slots
from fusions.runtime import packages
from fusions.runtime.feeds import Sizes, adapted, make_feed
from fusions.runtime.local import Local
from fusions.runtime.runner import Entry, Setup
from fusions.runtime.web.browser import Browser

FILLED = {"FLOAT": np.float32, "FLOAT16": np.float16, "UINT8": np.uint8}


@dataclasses.dataclass
class Race:
    name: str
    entries: dict[str, tuple[Path | ir.Model, Setup]]
    sizes: dict[str, Sizes]
    rounds: int = 8


def pack(races, folder):
    """Write the graphs with every large weight pointing at one seeded file, which `time` makes."""
    folder.mkdir(parents=True, exist_ok=True)
    plan, longest = [], dict.fromkeys(FILLED, 1)
    for race in races:
        entries = {}
        for label, (source, setup) in race.entries.items():
            model = files.load(source) if isinstance(source, Path) else source
            for tensor, put in external_slots(model):
                if tensor.dtype.name in FILLED:
                    longest[tensor.dtype.name] = max(longest[tensor.dtype.name], tensor.size)
                    place = f"{tensor.dtype.name}.bin", 0, tensor.nbytes, tensor.dtype
                    put(ir.ExternalTensor(*place, shape=tensor.shape, name=tensor.name))
            file = f"{len(plan)}-{len(entries)}.onnx"
            onnx.save(gaps.to_proto(model), folder / file)
            entries[label] = file, dataclasses.asdict(setup)
        sizes = {label: dataclasses.asdict(each) for label, each in race.sizes.items()}
        plan.append({"name": race.name, "entries": entries, "sizes": sizes, "rounds": race.rounds})
    (folder / "plan.json").write_text(json.dumps({"races": plan, "weights": longest}))


def feeds_of(first, model, sizes):
    """Give a model, as far as it takes them, the inputs of the first in its race."""
    names = {value.name for value in model.graph.inputs}
    feeds = (adapted(make_feed(first, each), model) for each in sizes)
    return [{name: feed[name] for name in feed if name in names} for feed in feeds]


def time(folder, web=None):
    """Yield, for each race and size, the timing of each entry or the reason why it has none.

    `web` is a version of onnxruntime-web, to run in Chromium.
    """
    plan = json.loads((folder / "plan.json").read_bytes())
    rng = np.random.default_rng(0)
    for name, count in plan["weights"].items():
        noise = rng.random(count, np.float32)
        content = noise * 255 if name == "UINT8" else (noise - 0.5) * 0.07
        content.astype(FILLED[name]).tofile(folder / f"{name}.bin")
    for race in plan["races"]:
        model, entries = None, []
        for file, setup in race["entries"].values():
            own = files.load(folder / file)
            model = model or own
            feeds = feeds_of(model, own, [Sizes(**each) for each in race["sizes"].values()])
            entries.append(Entry(folder / file, Setup(**setup), feeds))
        with Browser(packages.web_package(web)) if web else Local() as runner:
            try:
                outcomes = runner.race(entries, caches(model), race["rounds"])
            except RunError as error:
                outcomes = [[error] * len(entries)] * len(race["sizes"])
        for size, timings in zip(race["sizes"], outcomes):
            found = (str(t) if isinstance(t, RunError) else dataclasses.asdict(t) for t in timings)
            yield {"race": race["name"], "size": size, "timings": dict(zip(race["entries"], found))}
