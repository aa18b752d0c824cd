"""The flags that would make a result faster, and what each gives up."""

from collections.abc import Iterator

from fusions import conventions
from fusions.analysis.operators import GQA, MHA
from fusions.graph import Type, constant, holders, kind, operand, result, walk
from fusions.providers.placement import Placement
from fusions.providers.support import HARMLESS
from fusions.report.data import Finding, Hint, Survey

_LARGE = 10_000_000
"""Bytes of fp32 weights from which a smaller type is worth mentioning."""
_SCORES_SLOT, _SINK_SLOT = 3, 11


def hints(placement: Placement, after: Survey, choices: list[Finding]) -> Iterator[Hint]:
    target, model = placement.target, placement.facts.model
    nodes = list(walk(model.graph))
    attentions = [node for node in nodes if kind(node) in (MHA, GQA)]
    logits, pasts = conventions.logits(model), conventions.pasts(model)
    if pasts and logits and logits.shape and logits.shape[1] != 1:
        yield Hint(
            "--last-token",
            "a prompt scores, and reads back, one position instead of all",
            "the logits of earlier positions, which generation does not use",
        )
    if attentions and conventions.masks(model) and not conventions.is_unpadded(model):
        yield Hint(
            "--assume no-padding",
            "attention needs no mask" + ", and can take its cache in place" * bool(pasts),
            "padded batches, on which the result stops with an error",
        )
    if not target.is_browser:
        return
    is_slowed = any(result(n, _SCORES_SLOT) or operand(n, _SINK_SLOT) for n in attentions)
    if is_slowed or any(each.name == "AttentionFusion" for each in choices):
        yield Hint(
            "--adapter nvidia, with a --runtime from 1.29; or --adapter apple",
            "attention over several tokens takes the flash kernel",
            "other GPUs, on which that kernel gives wrong values",
        )
    weights = filter(None, map(constant, {value for node in nodes for value in node.inputs}))
    if sum(each.nbytes for each in weights if each.dtype == Type.FLOAT) > _LARGE:
        yield Hint(
            "--dtype fp16, or q4f16",
            "a half or a seventh of the size, and faster products",
            "some accuracy, which --verify measures",
        )
    if any(node.op_type == "InstanceNormalization" for node in nodes) and not target.device_only:
        yield Hint(
            "--device-only",
            "one kernel for each group norm",
            "running on the CPU, as a browser without a GPU would",
        )
    is_on_device = all(each.cause in HARMLESS for each in after.fallbacks) and not after.readbacks
    can_capture = conventions.tokens(model, conventions.POSITIONS) or not pasts
    has_capture = target.main and target.main.int64_ops and not target.graph_capture
    if has_capture and is_on_device and can_capture and not holders(model.graph):
        yield Hint(
            "--graph-capture, with --dim for every size" + " and no-padding" * bool(pasts),
            "the runtime replays the GPU's commands, and spends little time on the CPU",
            "other sizes, the CPU, and the run-time checks",
        )
