"""Compare everything that the analysis claims about a model with a real run of it."""

import numpy as np
import onnx

from fusions import interop
from fusions.analysis import dims
from fusions.analysis.assumptions import Assumptions
from fusions.analysis.facts import Facts
from fusions.analysis.ranges import Ranges
from fusions.graph import is_used


def with_every_output(model):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    taken = {info.name for info in model.graph.output}
    names = (
        name for node in model.graph.node for name in node.output if name and name not in taken
    )
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed


def check_claims(model, feed, outputs):
    """`outputs` holds every value of a run of `with_every_output(model)`. Return a claim count."""
    loaded = interop.to_ir(model)
    facts, actual = Facts(loaded, Assumptions.by_name(loaded)), {**feed, **outputs}
    ranges, sizes = Ranges(facts), facts.sizes(None)
    computed = (value for node in loaded.graph for value in node.outputs if is_used(value))
    lengths, count = {}, 0
    for value in (*loaded.graph.inputs, *computed):
        content, fact = actual.get(value.name), facts[value]
        if not isinstance(content, np.ndarray) or content.dtype == object:
            continue
        where = f"{value.name}: {fact}, in fact {content.dtype}{content.shape}"
        if fact.dtype is not None and fact.dtype.name.startswith("FLOAT8"):
            continue  # The runtime hands these over as bytes.
        assert fact.dtype is None or fact.dtype.numpy() == content.dtype, where
        assert fact.shape is None or len(fact.shape) == content.ndim, where
        claims = [*zip(fact.shape or (), content.shape), *zip(fact.items or (), content.flat)]
        for dim, number in claims:
            if (atom := dims.as_atom(dim)) is not None and not atom.op:
                lengths.setdefault(atom, number)
            try:
                assert dims.evaluate(dim, lengths) == number, where
            except KeyError:
                continue  # It names a length inside a subgraph, which this run does not show.
            low, high = sizes.bounds(dim)
            assert low <= number <= high, where
        if (bounds := ranges(value)) is not None and content.size:
            largest = float(np.abs(content[np.isfinite(content)]).max(initial=0))
            slack = 1e-3 * largest if content.dtype.kind == "f" else 0
            low, high = content.min().item(), content.max().item()
            assert bounds[0] - slack <= low <= high <= bounds[1] + slack, f"{where} {bounds}"
        count += len(claims)
    return count
