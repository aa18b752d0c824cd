"""Check each result with its real weights, and count what the real WebGPU provider does."""

import tempfile
from pathlib import Path

from suite import MODELS

import fusions
from fusions import files
from fusions.graph import walk
from fusions.providers.names import WEBGPU
from fusions.providers.placement import PROVIDER
from fusions.runtime import trace
from fusions.runtime.child import Child
from fusions.runtime.feeds import make_feed
from fusions.runtime.runner import Setup


def count(names):
    for name in names:
        source = MODELS[name].fetch()
        with tempfile.TemporaryDirectory() as folder, Child() as child:
            fusions.optimize(source, WEBGPU).save(result := Path(folder, "model.onnx"))
            feed = make_feed(files.load(source), MODELS[name].sizes)
            row = {"model": name}
            for label, path in (("original", source), ("fusions", result)):
                run = trace.execution(child, path, Setup(WEBGPU), feed)
                row[label] = {
                    "nodes": run.nodes,
                    "dispatches": run.dispatches,
                    "cpu_nodes": run.cpu_nodes,
                    "uploads": run.ops["MemcpyFromHost"],
                    "readbacks": run.ops["MemcpyToHost"],
                }
            verdict = fusions.verify(source, result, WEBGPU)
            yield row | {"same": verdict.same, "error": verdict.error}


def predictions(names):
    """Compare predicted owners and copies with the runtime's, before and after optimizing."""
    for name in names:
        for int64 in (False, True):
            for stage, options in (("original", {"pipeline": fusions.Pipeline(())}), ("ours", {})):
                found = fusions.optimize(
                    MODELS[name].fetch(), WEBGPU, enable_int64=int64, **options
                )
                with tempfile.TemporaryDirectory() as folder, Child() as child:
                    found.save(path := Path(folder, "model.onnx"))
                    real = child(trace.assignment, path, Setup(WEBGPU, enable_int64=int64))
                owners = {n.name: n.metadata_props.get(PROVIDER) for n in walk(found.model.graph)}
                shared, said = owners.keys() & real.owners.keys(), found.report.after
                yield {
                    "model": f"{name}, {stage}{', int64' if int64 else ''}",
                    "compared": len(shared),
                    "wrong": sorted(n for n in shared if owners[n] != real.owners[n]),
                    "predicted": [said.uploads, said.readbacks],
                    "real": [real.uploads, real.readbacks],
                }
