"""Find the first node of a model that a provider gets wrong."""

import bisect
import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fusions import files, interop
from fusions.analysis.facts import Facts
from fusions.errors import RunError
from fusions.graph import (
    attribute,
    constant,
    detach,
    drop_unread_initializers,
    initializer,
    label,
    operands,
    with_contents,
)
from fusions.passes.simplify.constant_if import inline_branch
from fusions.rewrite.names import Names
from fusions.runtime.compare import difference
from fusions.runtime.precision import precisions
from fusions.runtime.runner import Feed, Outcome

Run = Callable[[Path, Feed], Outcome]


@dataclasses.dataclass(frozen=True)
class Culprit:
    name: str
    op: str
    model: ir.Model
    """The node alone, with its weights."""
    feed: Feed
    """What it was given when it went wrong."""


class Locator:
    """Halves the model until the part that still goes wrong ends in one node."""

    def __init__(self, model: ir.Model, feed: Feed, right: Run, wrong: Run, folder: Path) -> None:
        self._model, self._feed, self._right, self._wrong = model, feed, right, wrong
        self._path = folder / "part.onnx"

    def culprit(self) -> Culprit | None:
        """Return None if only the runtime's own fusions of several nodes go wrong."""
        while True:
            nodes = list(self._model.graph)
            index = bisect.bisect_left(range(1, len(nodes) + 1), True, key=self._goes_wrong)
            if index == len(nodes):
                return None
            node = nodes[index]
            given = self._right(self._part(index), self._feed) if index else {}
            if isinstance(given, RunError):
                return None
            given = {**self._feed, **given}
            if node.op_type != "If":
                return _alone(node, self._model, given)
            test = constant(condition := operands(node)[0])
            taken = (given[condition.name or ""] if test is None else test.numpy()).item()
            branch = attribute(node, "then_branch" if taken else "else_branch")
            inline_branch(node, branch, Names(self._model))

    def _goes_wrong(self, count: int) -> bool:
        path = self._part(count)
        wanted, got = self._right(path, self._feed), self._wrong(path, self._feed)
        if isinstance(wanted, RunError) or isinstance(got, RunError):
            return not isinstance(wanted, RunError)
        allowed = precisions(files.load(path))
        return any(difference(wanted[k], got[k], allowed[k].tolerance)[1] for k in wanted)

    def _part(self, count: int) -> Path:
        """Write the first nodes, with all that the others read of them as outputs."""
        part = interop.to_ir(self._model)
        nodes, facts = list(part.graph), Facts(part)
        later = (
            value
            for node in nodes[count:]
            for each in with_contents(node)
            for value in operands(each)
        )
        early = set(nodes[:count])
        needed = dict.fromkeys((*later, *part.graph.outputs, *nodes[count - 1].outputs))
        outputs = [value for value in needed if value.name and value.producer() in early]
        for value in outputs:
            value.shape = None
            if (dtype := facts[value].dtype) is not None:
                value.dtype = dtype
        part.graph.outputs[:] = outputs
        for node in nodes[count:]:
            detach(node)
        part.graph.remove(nodes[count:])
        drop_unread_initializers(part.graph)
        files.save(part, self._path)
        return self._path


def _alone(node: ir.Node, model: ir.Model, given: Feed) -> Culprit | None:
    """Floats stay inputs, so that the runtime does not fold the node away."""
    graph = ir.Graph([], [], nodes=[], name="fault", opset_imports=dict(model.opset_imports))
    made: dict[ir.Value | None, ir.Value | None] = {None: None}
    feed = {}
    for index, value in enumerate(dict.fromkeys(operands(node))):
        content = given.get(value.name or "")
        tensor = value.const_value if content is None else ir.tensor(np.asarray(content))
        if tensor is None:
            return None
        new = made[value] = initializer(f"input{index}", ir.tensor(tensor.numpy(), tensor.dtype))
        if index == 0 or (content is not None and tensor.dtype.is_floating_point()):
            feed[f"input{index}"], new.const_value = tensor.numpy(), None
            graph.inputs.append(new)
        else:
            graph.register_initializer(new)
    outputs = [ir.Value(name=f"output{i}" if v.name else "") for i, v in enumerate(node.outputs)]
    inputs = [made[value] for value in node.inputs]
    graph.append(
        ir.Node(
            node.domain,
            node.op_type,
            inputs,
            node.attributes.values(),
            outputs=outputs,
            name=label(node),
        )
    )
    graph.outputs.extend(value for value in outputs if value.name)
    small = ir.Model(graph, ir_version=model.ir_version)
    facts = Facts(small)
    for value in graph.outputs:
        if (dtype := facts[value].dtype) is not None:
            value.dtype = dtype
    return Culprit(label(node), node.op_type, small, feed)
