"""What each release of the runtime accepts in a model file, whatever provider runs it."""

import dataclasses
import functools
import json
from importlib import resources

import onnx_ir as ir

from fusions.providers.releases import Release


@dataclasses.dataclass(frozen=True)
class Loader:
    ir_version: int
    opset: int
    operators: dict[str, str]
    """For each of the runtime's own operators: its most inputs, its most outputs, and its
    attributes, as in "8 3 num_heads scale"."""

    def objection(self, node: ir.Node) -> str | None:
        """Say why a node of one of the runtime's own operators would not load."""
        if node.op_type not in self.operators:
            return f"it has no {node.op_type}"
        inputs, outputs, *attributes = self.operators[node.op_type].split()
        if len(node.inputs) > int(inputs) or len(node.outputs) > int(outputs):
            return f"its {node.op_type} has at most {inputs} inputs and {outputs} outputs"
        strays = [name for name in node.attributes if name not in attributes]
        return f"its {node.op_type} has no attribute {strays[0]}" if strays else None


@functools.cache
def loaders() -> dict[Release, Loader]:
    """The file lists for each release only the operators that it added or changed."""
    found, operators = {}, dict[str, str]()
    stored = json.loads((resources.files(__package__) / "tables" / "loaders.json").read_bytes())
    for release, entry in stored.items():
        operators = {op: form for op, form in (operators | entry["operators"]).items() if form}
        found[Release.of(release)] = Loader(entry["ir_version"], entry["opset"], operators)
    return found


def loader_of(release: Release) -> Loader:
    """A plugin that is ahead of ONNX Runtime is loaded by the newest release."""
    return loaders()[min(release, max(loaders()))]


def dumps(every: dict[Release, Loader]) -> str:
    stored, before = {}, dict[str, str]()
    for release, loader in sorted(every.items()):
        now = dict.fromkeys(before, "") | loader.operators
        changes = {op: now[op] for op in sorted(now) if now[op] != before.get(op)}
        stored[str(release)] = dataclasses.asdict(loader) | {"operators": changes}
        before = loader.operators
    return json.dumps(stored, indent=1) + "\n"
