"""`optimize` and `explain`."""

import bisect
import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

import onnx_ir as ir

from fusions import files, interop
from fusions.errors import CheckError, FallbackError, ModelError
from fusions.files import gaps
from fusions.files.structure import check_arguments, put_in_order
from fusions.fixed_sizes import declare_outputs, fix_sizes
from fusions.graph import count_ops
from fusions.interop import ModelLike, PathLike
from fusions.pipeline import Pipeline, Progress
from fusions.providers.placement import assign
from fusions.providers.target import Target
from fusions.report.data import Report, Survey
from fusions.report.notes import notes
from fusions.report.survey import findings, listing, survey
from fusions.rewrite import Workspace
from fusions.rewrite.journal import Journal, OutOfSteps, Step
from fusions.runtime.verify import Verifier

M = TypeVar("M")


class Options(TypedDict, total=False):
    """The keyword arguments of `optimize` and `explain`, named after the command's flags."""

    level: int
    only: Collection[str]
    skip: Collection[str]
    pipeline: Pipeline
    assign: Mapping[str, str]
    dims: Mapping[str, int]
    input_shapes: Mapping[str, Sequence[int]]
    kernels: PathLike | None
    enable_int64: bool
    adapter: str
    cpu_fallback: bool
    graph_capture: bool
    progress: Progress


@dataclasses.dataclass(frozen=True)
class Result(Generic[M]):
    model: M
    """Of the kind that was given; an onnx-ir model for a path."""
    report: Report

    def save(self, path: PathLike, *, external_data: bool = False) -> None:
        """Write the model atomically. `path` may be the file that it was read from."""
        own = self.model if isinstance(self.model, ir.Model) else interop.to_ir(self.model)
        files.save(own, path, external_data=external_data)


@overload
def optimize(
    model: PathLike, ep: str | None = None, *, verify: Any = False, **options: Unpack[Options]
) -> Result[ir.Model]: ...
@overload
def optimize(
    model: M, ep: str | None = None, *, verify: Any = False, **options: Unpack[Options]
) -> Result[M]: ...
def optimize(
    model: Any, ep: str | None = None, *, verify: Any = False, **options: Unpack[Options]
) -> Result[Any]:
    """Rewrite a model for an execution provider. The caller's object is not changed.

    `model` is a path, an `onnx.ModelProto`, an onnx-ir model or a graphsurgeon graph. With
    `verify=True`, or a list of feeds, both models are run, and a difference is a `CheckError`.
    """
    job = _Job(model, ep, options)
    workspace = job.prepare()
    report = job.run(workspace)
    if not job.target.cpu_fallback:
        _require_no_fallback(report.after, job.target)
    if verify:
        report.notes.append(job.verify(workspace, None if verify is True else verify))
    return Result(interop.like(model, workspace.model), report)


def explain(
    model: ModelLike, ep: str | None = None, *, all_nodes: bool = False, **options: Unpack[Options]
) -> Report:
    """Report on a model (`before`), and on what `optimize` would make of it (`after`)."""
    job = _Job(model, ep, options)
    return job.run(job.prepare(), all_nodes=all_nodes)


class _Job:
    def __init__(self, source: ModelLike, ep: str | None, options: Options) -> None:
        if strays := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(strays)!r}")
        self.source, self.options = source, options
        self.target = Target.create(
            ep,
            kernels=options.get("kernels"),
            enable_int64=options.get("enable_int64", False),
            adapter=options.get("adapter", "any"),
            cpu_fallback=options.get("cpu_fallback", True),
            graph_capture=options.get("graph_capture", False),
        )
        level = options.get("level", 2)
        self.pipeline = (options.get("pipeline") or Pipeline()).select(
            1 if level == 2 and self.target.provider is None else level,
            options.get("only", ()),
            options.get("skip", ()),
        )
        self.progress = options.get("progress", lambda _: None)
        self.fixed = options.get("dims", {}), options.get("input_shapes", {})

    def prepare(self, limit: int | None = None) -> Workspace:
        self.progress("read")
        model = interop.to_ir(self.source)
        assign(model, self.options.get("assign", {}))
        if any(self.fixed):
            fix_sizes(model, *self.fixed)
        return Workspace(model, self.target, Journal(limit))

    def run(self, workspace: Workspace, *, all_nodes: bool = False) -> Report:
        model, journal = workspace.model, workspace.journal
        counts, interface = count_ops(model.graph), _interface(model)
        trainable = gaps.is_trainable(model)
        pipeline = Pipeline(()) if trainable else self.pipeline
        pipeline.load(workspace)
        workspace.refresh()
        before = dataclasses.replace(survey(workspace.placement), ops=counts)
        nodes = listing(workspace.placement) if all_nodes else []
        pipeline.run(workspace, self.progress)
        _check_structure(model, interface)
        self._finish(workspace)
        near_misses = (
            (name, reason, node)
            for node, reasons in journal.refusals.items()
            for name, reason in reasons.items()
            if workspace.is_alive(node)
        )
        remarks = ["Training may change any weight, so nothing was rewritten."] * trainable
        return Report(
            self.target.provider,
            before,
            survey(workspace.placement),
            dict(Counter(step.name for step in journal.steps)),
            findings(near_misses),
            [*remarks, *notes(workspace.placement)],
            nodes,
        )

    def verify(self, result: Workspace, feeds: Sequence[Mapping[str, Any]] | None) -> str:
        """Compare with the original. On a difference, find the first rewrite that causes one."""
        self.progress("verify")
        with Verifier(self.source, result.model, self.target, feeds) as verifier:
            verdict = verifier.compare(result.model)
            if verdict.same:
                return verdict.summary

            def is_wrong_after(count: int) -> bool:
                self.progress(f"look for the fault, after {count} rewrites")
                return not verifier.compare(self._partial(count), unfinished=True)

            steps = result.journal.steps
            count = bisect.bisect_left(range(len(steps)), True, key=is_wrong_after)
        raise CheckError(f"{verdict.summary} {_blame(steps[count - 1] if count else None)}")

    def _partial(self, count: int) -> ir.Model:
        workspace = self.prepare(limit=count)
        with contextlib.suppress(OutOfSteps):
            self.pipeline.load(workspace)
            self.pipeline.run(workspace)
        return workspace.model

    def _finish(self, workspace: Workspace) -> None:
        workspace.refresh()
        workspace.placement.store()
        if any(self.fixed):
            declare_outputs(workspace.model, workspace.facts)


def _blame(step: Step | None) -> str:
    if step is None:
        return "The difference is there before any rewrite."
    where = f" to {', '.join(map(repr, step.nodes))}" if step.nodes else ""
    return (
        f"It first appears when {step.name} is applied{where}; --skip {step.name} leaves that out."
    )


def _interface(model: ir.Model) -> list[tuple[object, ...]]:
    fixed = model.ir_version < 4
    inputs = (value for value in model.graph.inputs if not (fixed and value.is_initializer()))
    return [
        *((value.name, value.type, value.shape, value.is_initializer()) for value in inputs),
        *((value.name, value.type, value.shape) for value in model.graph.outputs),
    ]


def _check_structure(model: ir.Model, interface: list[tuple[object, ...]]) -> None:
    try:
        put_in_order(model)
        check_arguments(model)
    except ModelError as error:
        raise CheckError(f"the passes left the model invalid: {error}") from error
    if _interface(model) != interface:
        raise CheckError("the passes changed the model's inputs or outputs")


def _require_no_fallback(result: Survey, target: Target) -> None:
    lines = [
        f"{each.op} ({each.cause}: {each.detail}): {', '.join(map(repr, each.nodes[:5]))}"
        + (f" and {len(each.nodes) - 5} more" if len(each.nodes) > 5 else "")
        for each in result.fallbacks
    ]
    if target.graph_capture:
        lines += [
            f"{c.op} ({c.cause}): {c.node!r}" for c in result.copies if c.direction != "input"
        ]
        lines += [f"{each.name} ({each.reason}): {each.nodes[0]!r}" for each in result.hazards]
    if lines:
        goal = "graph capture" if target.graph_capture else "running without the CPU"
        hint = ["Shape arithmetic goes away once --dim or --input-shape fixes every size."]
        hint *= any(each.cause == "shape arithmetic" for each in result.fallbacks)
        raise FallbackError("\n  ".join([f"these nodes are in the way of {goal}:", *lines, *hint]))
