"""One model's way through the pipeline."""

import bisect
import contextlib
import dataclasses
from collections import Counter
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from fusions import conventions, finishing, interop
from fusions.collector import patient_collector
from fusions.errors import CheckError, FallbackError, OptionError
from fusions.files import gaps
from fusions.files.writer import size_of
from fusions.finishing import Interface
from fusions.fixed_sizes import declare_outputs, fix_sizes
from fusions.generation import captured, last_token, no_padding
from fusions.graph import count_ops
from fusions.interop import ModelLike
from fusions.lossy import dtypes
from fusions.options import Options, TargetOptions
from fusions.pipeline import Pipeline
from fusions.providers.placement import assign
from fusions.providers.support import Cause
from fusions.providers.target import Target
from fusions.report import notes
from fusions.report.data import Conversion, Report, Survey
from fusions.report.hints import hints
from fusions.report.survey import findings, listing, survey
from fusions.rewrite import Editor, Pass, Stage, checks, input_checks
from fusions.rewrite.journal import Journal, OutOfSteps, Step
from fusions.rewrite.workspace import Liberties, Workspace

if TYPE_CHECKING:
    from fusions.runtime.reference import Feeds
    from fusions.runtime.verify import Verifier

_ALLOWED_SHARE, _ALLOWED_BYTES = 0.01, 100_000
"""By how much a result may be larger than its original: the greater of the two."""
_MOST_TRIES = 3


class Job:
    def __init__(self, source: ModelLike, ep: str | None, options: Options) -> None:
        if strays := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(strays)!r}")
        self._source, self._options = source, options
        given: dict[str, Any] = {
            k: v for k, v in options.items() if k in TargetOptions.__optional_keys__
        }
        self.target = Target.create(ep, **given)
        level = options.get("level", 2)
        level = 1 if level == 2 and self.target.provider is None else level
        self._pipeline = (options.get("pipeline") or Pipeline()).select(
            level, options.get("only", ()), options.get("skip", ())
        )
        self._liberties = Liberties(
            checks=level == 2 and self.target.cpu_fallback,
            dim_names=not options.get("ignore_dim_names", False),
        )
        self._progress = options.get("progress", lambda _: None)
        self._fixed = options.get("dims", {}), options.get("input_shapes", {})
        self._is_unpadded = no_padding.is_wanted(options.get("assume", ()))
        self.dtype = dtypes.parse_one(options.get("dtype", ()))
        if self.dtype.bits and level == 1:
            raise OptionError(f"--dtype {self.dtype.name} needs --ep, and Level 2")
        self.target = self.target.with_quantized_weights() if self.dtype.bits else self.target
        if options.get("max_error") is not None and not self.dtype.is_lossy:
            raise OptionError("--max-error needs a --dtype that changes the values")

    def run(self, *, all_nodes: bool = False) -> tuple[Workspace, Report]:
        """Constants may grow on the way. If they end up too large, start again more frugally."""
        with patient_collector():
            for tries in range(1, _MOST_TRIES + 2):
                workspace, report = self._attempt(all_nodes)
                extra, before = _extra_bytes(report), report.before.bytes or 0
                if self.dtype.is_lossy or extra <= max(_ALLOWED_BYTES, _ALLOWED_SHARE * before):
                    break
                if (frugal := self._more_frugal(workspace, tries)) == self._liberties:
                    gains = self._gains(workspace.journal)
                    report.notes.append(
                        notes.growth(extra, gains, self.target.provider is not None)
                    )
                    break
                self._liberties = frugal
        return workspace, report

    def require_no_fallback(self, result: Survey) -> None:
        lines = [
            f"{each.op} ({each.cause}: {each.detail}): {', '.join(map(repr, each.nodes[:5]))}"
            + (f" and {len(each.nodes) - 5} more" if len(each.nodes) > 5 else "")
            for each in result.fallbacks
        ]
        if self.target.graph_capture:
            copies = (copy for copy in result.copies if copy.direction != "input")
            lines += [f"{copy.op} ({copy.cause}): {copy.node!r}" for copy in copies]
            lines += [f"{each.name} ({each.reason}): {each.nodes[0]!r}" for each in result.hazards]
        if any(each.cause in (Cause.SHAPE_ARITHMETIC, Cause.CHECK) for each in result.fallbacks):
            lines.append("Shape arithmetic goes away once --dim or --input-shape fixes every size.")
        if lines:
            goal = "graph capture" if self.target.graph_capture else "running without the CPU"
            raise FallbackError("\n  ".join([f"these nodes are in the way of {goal}:", *lines]))

    def verify(self, result: Workspace, feeds: "Feeds | None") -> str:
        """Compare with the original. On a difference, find the first rewrite that causes one."""
        from fusions.runtime.places import Wishes  # Most runs need none of this.
        from fusions.runtime.verify import Verifier

        self._progress("verify")
        summaries = []
        for place in Wishes(self.target, near=interop.folders_of(self._source)).places():
            with Verifier(self._source, result.model, place, feeds) as verifier:
                if not (verdict := verifier.compare(result.model)):
                    step = self._first_wrong(result.journal.steps, verifier)
                    raise CheckError(f"{verdict.summary} {_blame(step)}")
                summaries.append(verdict.summary)
        return " ".join(summaries)

    def measure(self, result: Workspace, conversion: Conversion, feeds: "Feeds | None") -> None:
        """Record what a conversion costs, and hold that to `max_error`."""
        from fusions.lossy import measuring
        from fusions.runtime.places import Wishes

        self._progress("measure the error")
        feeds = feeds or measuring.unseen_text(self._source, result.model)
        for place in Wishes(self.target, near=interop.folders_of(self._source)).places():
            conversion.costs.extend(measuring.measure(self._source, result.model, place, feeds))
        if (most := self._options.get("max_error")) is not None:
            measuring.require_within(conversion, most)

    def _first_wrong(self, steps: list[Step], verifier: "Verifier") -> Step | None:
        def is_wrong_after(count: int) -> bool:
            self._progress(f"look for the fault, after {count} rewrites")
            return not verifier.compare(self._partial(count), unfinished=True)

        count = bisect.bisect_left(range(len(steps)), True, key=is_wrong_after)
        return steps[count - 1] if count else None

    def _prepare(self, limit: int | None = None) -> Workspace:
        self._progress("read")
        model = interop.to_ir(self._source)
        assign(model, self._options.get("assign", {}))
        if self._is_unpadded:
            no_padding.declare(model)
        if self._options.get("last_token"):
            last_token.require_logits(model)
        if self._captures_decoding(model):
            captured.prepare(model, self.target, self._pipeline, *self._fixed)
        elif any(self._fixed):
            fix_sizes(model, *self._fixed)
        return Workspace(model, self.target, Journal(limit), self._liberties)

    def _captures_decoding(self, model: ir.Model) -> bool:
        return self._is_unpadded and self.target.graph_capture and bool(conventions.pasts(model))

    def _rewrite(self, workspace: Workspace, interface: Interface) -> Conversion | None:
        """Keep `interface` up to date with the changes that were asked for."""
        model, conversion = workspace.model, None
        checks.drop_passed(workspace)
        workspace.journal.inputs_read = input_checks.inputs_read(model)
        if self._is_unpadded and not self._captures_decoding(model):
            no_padding.substitute(workspace)
        if self.dtype.is_lossy:
            conversion = self._convert(workspace)
            interface.follow(model, conventions.caches(model))
        if self._options.get("last_token"):
            Editor(workspace, Pass("LastToken", "")).restructure(last_token.keep_last)
            interface.follow(model, [conventions.LOGITS])
        self._pipeline.run(workspace, self._progress)
        if self._is_unpadded and self.target.cpu_fallback:
            no_padding.check(workspace)
        return conversion

    def _attempt(self, all_nodes: bool) -> tuple[Workspace, Report]:
        workspace = self._prepare()
        model, journal = workspace.model, workspace.journal
        counts, interface = count_ops(model.graph), Interface(model)
        size = interop.size_of(self._source, model)
        if not (trainable := gaps.is_trainable(model)):
            self._pipeline.load(workspace)
        workspace.refresh()
        before = survey(workspace.placement, workspace.exposure)
        nodes = listing(workspace.placement) if all_nodes else []
        conversion = None if trainable else self._rewrite(workspace, interface)
        oldest = finishing.finish(workspace, interface)
        if any(self._fixed):
            declare_outputs(model, workspace.facts)
        after = survey(workspace.placement, workspace.exposure, is_result=True)
        refused = [
            (reason.is_choice, (name, reason.text, node))
            for node, reasons in journal.refusals.items()
            for name, reason in reasons.items()
            if workspace.is_alive(node)
        ]
        choices = findings(each for is_choice, each in refused if is_choice)
        remarks = ["Training may change any weight, so nothing was rewritten."] if trainable else []
        return workspace, Report(
            self.target.provider,
            dataclasses.replace(before, ops=counts, bytes=size),
            dataclasses.replace(after, bytes=size_of(model)),
            dict(Counter(step.name for step in journal.steps)),
            near_misses=findings(each for is_choice, each in refused if not is_choice),
            notes=[*remarks, *notes.notes(workspace.placement, workspace.exposure), *journal.notes],
            nodes=nodes,
            choices=choices,
            repairs=findings(journal.repairs),
            checks=checks.described(model),
            oldest_runtime=oldest and str(oldest),
            runtimes=list(map(str, self.target.runtimes)),
            conversion=conversion,
            hints=list(hints(workspace.placement, after, choices)),
        )

    def _convert(self, workspace: Workspace) -> Conversion:
        """The exact passes fuse in fp32 first. Afterwards they tidy up, and repair for the type."""
        from fusions.lossy.conversion import Converter

        blames = self._options.get("max_error") is not None
        calibration = self._options.get("calibration", True)
        converter = Converter(workspace, self.dtype, calibration, blames, self._progress)
        converter.restate()
        self._pipeline.before(Stage.BRANCH).run(workspace, self._progress)
        # Which inputs must be uploaded depends on where the converted lookups run.
        self._pipeline.before(Stage.GATHER).for_one_form(workspace).run(workspace, self._progress)
        return converter.convert()

    def _more_frugal(self, workspace: Workspace, tries: int) -> Liberties:
        """Without the CPU, a constant that is not folded would keep the model from loading."""
        journal, liberties = workspace.journal, self._liberties
        if not journal.growth.keys() - {each.name for each in self._pipeline.passes if each.gain}:
            return liberties
        doubled = {value.name or "" for value in journal.copied if value.is_initializer()}
        known = liberties.uncopied
        uncopied = None if known is None or tries == _MOST_TRIES else frozenset({*known, *doubled})
        return dataclasses.replace(
            liberties, growth=not self.target.cpu_fallback, uncopied=uncopied
        )

    def _gains(self, journal: Journal) -> dict[str, int]:
        stated = {each.name: each.gain for each in self._pipeline.passes}
        gains = Counter[str]()
        for name, size in journal.growth.items():
            gains[stated.get(name) or "constants that no longer need the CPU"] += size
        return gains

    def _partial(self, count: int) -> ir.Model:
        workspace = self._prepare(limit=count)
        with contextlib.suppress(OutOfSteps):
            self._pipeline.load(workspace)
            workspace.refresh()
            self._rewrite(workspace, Interface(workspace.model))
        workspace.sweep_up()
        finishing.make_runnable(workspace)
        return workspace.model


def _extra_bytes(report: Report) -> int:
    return (report.after.bytes or 0) - (report.before.bytes or 0)


def _blame(step: Step | None) -> str:
    if step is None:
        return "The difference is there before any rewrite."
    where = f" to {', '.join(map(repr, step.nodes))}" if step.nodes else ""
    return (
        f"It first appears when {step.name} is applied{where}; --skip {step.name} leaves that out."
    )
