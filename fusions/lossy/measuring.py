"""`--verify` and `--max-error` for a model that was converted."""

import dataclasses
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fusions import interop
from fusions.conventions import LAST_TOKEN, caches
from fusions.errors import CheckError, RunError
from fusions.interop import ModelLike
from fusions.lossy import samples
from fusions.lossy.cost import cost_of, is_measurable
from fusions.report.data import Conversion, Cost
from fusions.report.text import described
from fusions.runtime.child import Child
from fusions.runtime.feeds import adapted
from fusions.runtime.places import Place, has_runtime
from fusions.runtime.reference import Feeds
from fusions.runtime.runner import Feed, Setup
from fusions.runtime.verify import Verifier, as_file

_TEXTS = 4
_STRIDE = 8
"""A model that scores only its last token is measured on beginnings of each text, so far apart."""
_NAMED = 3


def unseen_text(original: ModelLike, result: ir.Model) -> list[Feed] | None:
    """Let a language model write text on which it was not calibrated."""
    writer = samples.Writer.of(interop.to_ir(original))
    if writer is None or samples.Writer.of(result) is None or not has_runtime():
        return None
    with tempfile.TemporaryDirectory() as folder, Child() as child:
        path = as_file(original, Path(folder, "original.onnx"))
        texts = child(samples.write, path, Setup(), writer, _TEXTS, 1)
    step = _STRIDE if LAST_TOKEN in result.metadata_props else samples.TOKENS
    return [writer.feed(row[None, :end]) for row in texts for end in range(len(row), 0, -step)]


def measure(original: ModelLike, result: ir.Model, place: Place, feeds: Feeds | None) -> list[Cost]:
    """Compare the result on a provider with the original on the CPU, in all but the caches."""
    skipped = caches(result)
    with Verifier(original, result, place, feeds) as verifier:
        reference, where = verifier.reference, verifier.where
        runs = verifier.outcomes(result, [adapted(each, result) for each in reference.feeds])
    outputs = [each for each in runs if not isinstance(each, RunError)]
    for failure in (each for each in runs if isinstance(each, RunError)):
        raise CheckError(f"The converted model fails on {where}: {failure}.")
    costs = []
    for name in (n for n in reference.outputs[0] if n not in (*skipped, *reference.random)):
        pairs = [(want[name], have[name]) for want, have in zip(reference.outputs, outputs)]
        if pairs := [pair for pair in pairs if is_measurable(*pair)]:
            if any(not np.isfinite(have[np.isfinite(want)]).all() for want, have in pairs):
                raise CheckError(f"On {where}, output {name!r} is no longer finite.")
            costs.append(dataclasses.replace(cost_of(name, *zip(*pairs)), where=where))
    if not costs:
        raise RunError("nothing was measured: no output has the same shape in both models")
    return costs


def require_within(conversion: Conversion, most: float) -> None:
    worst = max(conversion.costs, key=lambda each: each.error)
    if worst.error <= most and not math.isnan(worst.error):
        return
    ranked = sorted(
        conversion.layers, key=lambda each: (each.share or 0, each.error or 0), reverse=True
    )
    named = (
        f"{each.name!r} ({each.type}{'' if each.share is None else f', {each.share:.0%}'})"
        for each in ranked[:_NAMED]
    )
    blame = f" The weights that contribute most are those of {', '.join(named)}." if ranked else ""
    raise CheckError(f"{described(worst)} That is over --max-error {most:g}.{blame}")
