"""Find the kernels of a backend of onnxruntime-web, which cannot list them, by loading models.

A model of one node loads with the CPU ruled out only if the backend has a kernel for it.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
from onnx import helper

from fusions.analysis.schemas import Signature, signature
from fusions.graph import MICROSOFT
from fusions.providers.kernels import Kernel, KernelTable
from fusions.runtime.runner import Setup
from fusions.runtime.web.browser import Browser

_TYPES = ("float", "float16", "int32", "uint32", "int64", "bool", "uint8", "int8", "int4", "uint4")
_FIRST_OPSET = 7
_BATCH = 200
_NOT_PLACED = re.compile(
    "fallback|find an implementation|Type Error|registered|invalid model|Inference|is not set"
    "|with code"
)
_CHANNELS_FIRST = ("Conv", "Pool", "BatchNorm", "InstanceNorm", "DepthToSpace", "GridSample")
_SETTINGS: dict[str, object] = {"kernel_shape": [1, 1], "equation": "ij->ji"}
_SETTINGS |= {"block_size": 32, "bits": 4, "K": 32}
_ONCE_REQUIRED: dict[str, dict[str, object]] = {
    "MatMulNBits": {"bits": 4},
    "FusedConv": {"activation": "Relu"},
}
_ONCE_RETURNED = {"GroupQueryAttention": 3}
"""Older releases insist on these attributes, and on this many outputs."""
_BY_TYPE: dict[int, object] = {
    onnx.AttributeProto.INT: 2,
    onnx.AttributeProto.INTS: [1, 1, 1],
    onnx.AttributeProto.FLOAT: 1.0,
    onnx.AttributeProto.STRING: "Relu",
}


class _Trial(NamedTuple):
    domain: str
    op: str
    signature: Signature
    types: dict[str, str]


def kernel_table(
    browser: Browser, provider: str, source: dict[str, str], like: KernelTable, opset: int
) -> KernelTable:
    """Try the operators of the table `like`, in every version up to `opset` and in every type."""
    trials = [trial for kernels in like.by_op.values() for trial in _trials(kernels, opset)]
    setup = Setup(provider, optimize=False, cpu_fallback=False)
    found: dict[tuple[str, str, int], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for start in range(0, len(trials), _BATCH):
        batch = trials[start : start + _BATCH]
        errors = browser.load_errors([_model(trial) for trial in batch], setup)
        for trial in (
            each for each, error in zip(batch, errors) if _was_placed(browser, each, error)
        ):
            types = found[trial.domain, trial.op, trial.signature.since]
            for variable, name in trial.types.items():
                types[variable].add(name)
    kernels = (
        Kernel(domain, op, since, since, {k: frozenset(v) for k, v in types.items()})
        for (domain, op, since), types in found.items()
    )
    return KernelTable(provider, source, [*_merged(kernels), *_control_flow(like, opset)])


def _was_placed(browser: Browser, trial: _Trial, error: str | None) -> bool:
    """A kernel that turns down our made-up attributes does so after the node was given to it.

    Where the CPU gives the same error, the node may not have come that far.
    """
    if error is None or _NOT_PLACED.search(error):
        return error is None
    return browser.load_errors([_model(trial)], Setup(optimize=False)) != [error]


def _trials(kernels: list[Kernel], opset: int) -> Iterator[_Trial]:
    """Vary one type variable at a time, from a choice that the newest known kernel takes."""
    domain, op = kernels[-1].domain, kernels[-1].op
    if domain not in ("", MICROSOFT) or op == "If" or op.startswith("Memcpy"):
        return
    for found in _versions(domain, op, opset):
        formals = {formal for _, formal in (*found.inputs, *found.outputs)}
        choices = {
            variable: [name for name in _TYPES if name in allowed]
            for variable, allowed in found.types.items()
            if variable in formals
        }
        base = {
            variable: min(
                names, key=lambda name: name not in kernels[-1].types.get(variable, names)
            )
            for variable, names in choices.items()
            if names
        }
        halved = {k: "float16" if v == "float" else v for k, v in base.items()}
        varied = [base | {variable: name} for variable in base for name in choices[variable]]
        if op == "GatherBlockQuantized":  # The backends have no type of table in common.
            varied += [each | {"T1": "uint4"} for each in varied]
        for types in dict.fromkeys(tuple(each.items()) for each in (base, halved, *varied)):
            yield _Trial(domain, op, found, dict(types))


def _versions(domain: str, op: str, opset: int) -> list[Signature]:
    numbers = [1] if domain else range(_FIRST_OPSET, opset + 1)
    return list({s.since: s for n in numbers if (s := signature(domain, op, n))}.values())


def _model(trial: _Trial) -> bytes:
    found, op = trial.signature, trial.op

    def declared(name: str, formal: str, rank: int | None = None) -> onnx.ValueInfoProto:
        spelling = trial.types.get(formal) or min(found.admits(formal))
        element = onnx.TensorProto.DataType.Value(spelling.upper())
        return helper.make_tensor_value_info(name, element, [None] * rank if rank else None)

    spatial = any(each in op for each in (*_CHANNELS_FIRST, "Resize"))
    inputs = [
        declared(name, formal, 4 if spatial and name.lower() in ("x", "w", "input") else None)
        for name, formal in found.inputs[: max(found.fewest[0], 1)]
    ]
    output = declared("result", found.outputs[0][1])
    settings = {
        name: _SETTINGS.get(name) or _BY_TYPE[found.attributes[name]] for name in found.required
    } | _ONCE_REQUIRED.get(op, {})
    if op == "Cast":
        settings["to"] = output.type.tensor_type.elem_type
    if op == "Split" and found.since >= 18:
        settings["num_outputs"] = 1
    if op == "Resize" and len(inputs) == 1:
        inputs += [onnx.ValueInfoProto(), helper.make_tensor_value_info("scales", 1, [4])]
    spare = [f"spare{index}" for index in range(1, _ONCE_RETURNED.get(op, found.fewest[1]))]
    node = helper.make_node(
        op, [each.name for each in inputs], ["result", *spare], domain=trial.domain
    )
    node.attribute.extend(itertools.starmap(helper.make_attribute, settings.items()))
    graph = helper.make_graph([node], "trial", [each for each in inputs if each.name], [output])
    opsets = [("", 13 if trial.domain else max(found.since, _FIRST_OPSET)), (MICROSOFT, 1)]
    imports = list(itertools.starmap(helper.make_opsetid, opsets))
    return helper.make_model(graph, ir_version=10, opset_imports=imports).SerializeToString()


def _merged(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Join neighbouring versions that take the same types."""
    joined: list[Kernel] = []
    for kernel in kernels:
        if joined and _continues(joined[-1], kernel):
            kernel = Kernel(kernel.domain, kernel.op, joined.pop().first, kernel.last, kernel.types)
        joined.append(kernel)
    return joined


def _continues(earlier: Kernel, later: Kernel) -> bool:
    before = signature(later.domain, later.op, later.first - 1)
    same = (earlier.domain, earlier.op, earlier.types) == (later.domain, later.op, later.types)
    return same and before is not None and before.since == earlier.last


def _control_flow(like: KernelTable, opset: int) -> list[Kernel]:
    """Its branches would need kernels too, so If is taken to be as in the other table."""
    return [each for each in like.by_op.get(("", "If"), []) if each.first <= opset]
