"""The report, and its versioned JSON form."""

import dataclasses
import json
from collections import Counter
from typing import Any

from fusions.errors import ModelError
from fusions.graph import FORMS

FORMAT = "fusions.report"
VERSION = 4


@dataclasses.dataclass(frozen=True)
class Operator:
    op: str
    domain: str
    opset: int | None
    since: int | None
    """The version of the operator's schema that the opset selects."""
    types: str


@dataclasses.dataclass(frozen=True)
class Node(Operator):
    name: str
    owner: str | None


@dataclasses.dataclass(frozen=True)
class Fallback(Operator):
    """Nodes that are alike, and that are on the CPU for the same cause."""

    cause: str
    detail: str
    remedy: str
    nodes: list[str]


@dataclasses.dataclass(frozen=True)
class Copy:
    direction: str
    value: str
    type: str
    node: str
    """The node that causes it."""
    op: str
    cause: str
    shape_only: bool
    """Whether its readers want only its shape, or only give it another."""
    graph: str
    """The subgraph that it is in; empty for the main graph."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """A near miss or a choice, named for its pass; or a hazard, named for itself."""

    name: str
    reason: str
    nodes: list[str]


@dataclasses.dataclass(frozen=True)
class Hint:
    flags: str
    gains: str
    gives_up: str


@dataclasses.dataclass(frozen=True)
class Survey:
    """One model on one target."""

    ops: dict[str, int]
    owners: dict[str, int]
    fallbacks: list[Fallback]
    copies: list[Copy]
    """Worst first."""
    hazards: list[Finding]
    bytes: int | None = None
    """The size of the model as one file. None in a report of version 1."""

    @property
    def nodes(self) -> int:
        return sum(self.ops.values())

    @property
    def readbacks(self) -> int:
        return self._in_a_run("readback")

    @property
    def uploads(self) -> int:
        return self._in_a_run("upload")

    @property
    def inputs(self) -> int:
        """Inputs that go straight to the device: copies, unless the caller keeps them there."""
        return self._in_a_run("input")

    def _in_a_run(self, direction: str) -> int:
        """Of a decoder's two forms only one runs."""
        counts = Counter(copy.graph for copy in self.copies if copy.direction == direction)
        return counts.total() - min(counts[name] for name in FORMS)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One matrix of a converted model, named for a node that reads it."""

    name: str
    type: str
    before: int
    after: int
    """Bytes."""
    error: float | None
    """Of its quantized weights, relative to their size."""
    share: float | None
    """Of the error that all matrices cause in the outputs, if that was measured."""


@dataclasses.dataclass(frozen=True)
class Cost:
    """How far one output is from the original's: as a distribution, if it holds logits."""

    output: str
    where: str = ""
    kl: float | None = None
    top_token: float | None = None
    cosine: float | None = None
    relative: float | None = None

    @property
    def error(self) -> float:
        return self.kl or self.relative or 0.0


@dataclasses.dataclass(frozen=True)
class Conversion:
    dtype: str
    calibration: str | None
    """What the model was calibrated on."""
    layers: list[Layer]
    costs: list[Cost] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Report:
    provider: str | None
    before: Survey
    after: Survey
    rewrites: dict[str, int]
    """How often each pass applied."""
    near_misses: list[Finding]
    notes: list[str]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    """Every node of the input, if `explain` was asked for them."""
    choices: list[Finding] = dataclasses.field(default_factory=list)
    """What could have been fused, but is faster as it is."""
    repairs: list[Finding] = dataclasses.field(default_factory=list)
    """The hazards that the input had, and the result has not."""
    checks: list[str] = dataclasses.field(default_factory=list)
    """What each of the result's run-time checks says when it stops a run."""
    oldest_runtime: str | None = None
    """The release of ONNX Runtime from which all load and run the result."""
    runtimes: list[str] = dataclasses.field(default_factory=list)
    """The runtimes that the result was made for, if any were named."""
    conversion: Conversion | None = None
    """What `--dtype` did."""
    hints: list[Hint] = dataclasses.field(default_factory=list)
    """The flags that would make the result faster."""

    def to_data(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_data(), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        try:
            data = json.loads(text)
            if data.pop("format") != FORMAT or data.pop("version") > VERSION:
                raise ModelError("that is not a report, or is one from a newer fusions")
            findings = {
                key: [Finding(**each) for each in data.get(key, ())]
                for key in ("near_misses", "choices", "repairs")
            }
            surveys = {key: _survey(data[key]) for key in ("before", "after")}
            nodes = [Node(**each) for each in data["nodes"]]
            conversion = data.get("conversion") and _conversion(data["conversion"])
            hints = [Hint(**each) for each in data.get("hints", ())]
            parts = {"nodes": nodes, "conversion": conversion, "hints": hints}
            return cls(**data | surveys | findings | parts)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"that is not a report ({error!r})") from error


def _survey(data: dict[str, Any]) -> Survey:
    kinds: dict[str, Any] = {"fallbacks": Fallback, "copies": Copy, "hazards": Finding}
    data |= {key: [kind(**each) for each in data[key]] for key, kind in kinds.items()}
    return Survey(**data)


def _conversion(data: dict[str, Any]) -> Conversion:
    layers, costs = [Layer(**each) for each in data["layers"]], data["costs"]
    return Conversion(data["dtype"], data["calibration"], layers, [Cost(**each) for each in costs])
