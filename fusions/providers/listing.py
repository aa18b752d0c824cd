"""The page of known faults, generated from the profiles."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fusions.providers import names, overtaking
from fusions.providers.hazard import Hazard, Way
from fusions.providers.profile import Profile

_INTRODUCTION = """# Faults of the runtime

Each entry is a form of a node that a kernel of ONNX Runtime gets wrong or rejects. "Repair" lists
the ways in which [`optimize`](probing.md) restates it, of which it takes the first that fits. A
fault without one is kept out of new nodes, and named if a model has it.
"""
_NOTATION = """\
Each links to a small model in ONNX's text format that shows it. The model's `# feed:` line gives
every input as values, or as a shape and a range to draw from. Compare the provider with the CPU.
"""
_BETWEEN_KERNELS = """\
## Between kernels

{}, on JSEP from 1.21. **Wrong values.** {}
The repair hides the upload's shape from the runtime, so that it gets memory of its own: an axis
gets a name that nothing else has or, if all sizes are fixed, the tensor passes through a Compress.
Where that would slow native WebGPU, a result for it stops on JSEP instead.

In release 1.23, on both backends, a model does not load if the CPU and the GPU read the same
constant of 128 bytes or more. The repair gives the CPU a copy.
"""


def markdown(profiles: Iterable[Profile], examples: Path | None) -> str:
    """`examples` holds `provider/hazard.onnxtxt`. Links lead there from a folder beside it."""
    parts = [_INTRODUCTION, *([_NOTATION] if examples else [])]
    for profile in profiles:
        rows = ["| Fault | Operators | Releases | Effect | Repair |", "|---|---|---|---|---|"]
        for hazard in sorted(profile.hazards, key=lambda each: each.name):
            sample = examples and examples / names.short(profile.provider) / hazard.name
            rows.append(f"| {' | '.join(_cells(hazard, sample))} |")
        parts += [f"## On {profile.title}\n", "\n".join(rows) + "\n"]
    sample = examples and examples / "js" / overtaking.NAME
    parts.append(_BETWEEN_KERNELS.format(_link(overtaking.NAME, sample), overtaking.EFFECT))
    return "\n".join(parts)


def _link(name: str, sample: Path | None) -> str:
    return f"[{name}](../{sample.as_posix()}.onnxtxt)" if sample else name


def _cells(hazard: Hazard, sample: Path | None) -> Iterator[str]:
    yield _link(hazard.name, sample)
    yield ", ".join(sorted(re.sub(r".*\.", "", op) for op in hazard.ops))
    yield str(hazard.releases)
    yield f"**{'Wrong values' if hazard.silent else 'Error'}.** {hazard.effect}"
    yield " ".join(way.value for way in Way if way in hazard.ways and way is not Way.CPU_ONLY)
