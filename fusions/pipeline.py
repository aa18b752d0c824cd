"""The order of passes, and how they are run."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from importlib import metadata
from itertools import groupby
from typing import Self

from fusions import allowlists
from fusions.errors import OptionError, unknown
from fusions.graph import kind
from fusions.passes import built_in
from fusions.passes.attention.one_token import step_of
from fusions.providers import names
from fusions.rewrite import Editor, Pass, Stage
from fusions.rewrite.driver import Driver, unsettled
from fusions.rewrite.workspace import Workspace

ORDER: dict[Stage, tuple[str, ...]] = {
    # Level 1, which emits standard ONNX.
    Stage.NORMALIZE: (
        "FunctionInlining",
        "ConstantLifting",
        "DeadCodeElimination",
        "WeightDeduplication",
    ),
    Stage.SIMPLIFY: (
        "IdentityElimination",
        "ConstantFolding",
        "CommonSubexpressionElimination",
        "NoOpElimination",
        "ShapeSimplification",
        "CastChainElimination",
        "ViewMerging",
        "ViewHoisting",
        "SliceMerging",
        "NormFolding",
        "ConstantIfInlining",
    ),
    Stage.RECOGNIZE: (
        "GeluFusion",
        "FastGeluFusion",
        "LayerNormFusion",
        "RmsNormFusion",
        "ConvFolding",
        "MatMulScaleFolding",
        "SliceHoisting",
    ),
    # Level 2.
    Stage.LOWER: (
        "NanGuardRemoval",
        "StandardAttentionLowering",
        "StandardRotaryLowering",
        "ForeignFusionLowering",
        "IndexTabulation",
        "GridIndexingRemoval",
        "CastHoisting",
        "EinsumLowering",
        "GemmTransposeFolding",
        "GemmUnwrapping",
        "OpsetLowering",
    ),
    Stage.PLACE: ("FallbackLowering",),
    Stage.FUSE: (
        "GeluFusion",
        "FastGeluFusion",
        "QuickGeluFusion",
        "LayerNormFusion",
        "RmsNormFusion",
        "RotaryEmbeddingFusion",
        "AttentionFusion",
        "MatMulScaleFolding",
    ),
    Stage.CHOOSE: ("AttentionLowering",),
    Stage.BRANCH: ("DecodeBranching", "OneTokenAttention"),
    Stage.MERGE: (
        "RowFlattening",
        "BiasGeluFusion",
        "BiasFastGeluFusion",
        "SkipLayerNormFusion",
        "SkipRmsNormFusion",
        "AttentionBiasFusion",
        "GroupNormFusion",
        "SplitGeluFusion",
        "ChannelOrderFolding",
    ),
    Stage.PACK: ("ProjectionPacking", "PackedAttentionFusion", "BiasAddFusion"),
    Stage.REPAIR: ("Repair",),
    Stage.GATHER: ("UploadGathering",),
    Stage.LAST: ("CapturedOutputCopying",),
}
"""The stages run in this order, and again until nothing changes. Within a stage, the earlier pass
wins where two apply."""

ENTRY_POINTS = "fusions.passes"
ALWAYS = ("ConstantLifting", "DeadCodeElimination", "IdentityElimination", "AttentionLowering")
"""What `only` keeps in any case, since the others do nothing useful without them."""
ON_LOADING = ("FunctionInlining", "ConstantLifting")
"""What the runtime itself does to a model before it places the nodes."""

_FOR_ONE_KERNEL = ("ChannelOrderFolding", "AttentionBiasFusion")
"""They fit the weights to MultiHeadAttention."""
_MAX_ROUNDS = 12

Progress = Callable[[str], None]


class Pipeline:
    """A list of passes. By default: ours in production order, then those of other packages."""

    def __init__(self, passes: Iterable[Pass] | None = None) -> None:
        self._passes: list[Pass] = []
        for each in (*_production(), *_installed()) if passes is None else passes:
            self.add(each)

    @property
    def passes(self) -> Sequence[Pass]:
        """The passes in order. One that has a form at each level appears twice."""
        return tuple(self._passes)

    def add(self, new: Pass, *, before: str | None = None, after: str | None = None) -> Self:
        """Add a pass at the end of its stage, or next to another pass and in that one's stage."""
        if not isinstance(new, Pass):
            raise OptionError(f"{new!r} is not a pass; make one with @fusions.rule")
        if any((each.name, each.level) == (new.name, new.level) for each in self._passes):
            raise OptionError(f"the pipeline already has a pass named {new.name}")
        if new.providers is not None:
            new = dataclasses.replace(new, providers=set(map(names.resolve, new.providers)))
        if before is not None and after is not None:
            raise OptionError("give `before` or `after`, not both")
        if (neighbour := before or after) is None:
            index = sum(each.runs_in <= new.runs_in for each in self._passes)
        else:
            beside = self._named(neighbour)[0 if before else -1]
            new = dataclasses.replace(new, stage=beside.runs_in)
            index = self._passes.index(beside) + (after is not None)
        self._passes.insert(index, new)
        return self

    def remove(self, *unwanted: str) -> Self:
        gone = [each for name in unwanted for each in self._named(name)]
        self._passes = [each for each in self._passes if each not in gone]
        return self

    def move(self, name: str, *, before: str | None = None, after: str | None = None) -> Self:
        rest = Pipeline(self._passes).remove(name)
        for each in self._named(name):
            rest.add(each, before=before, after=after)
        self._passes = rest._passes
        return self

    def allow(
        self, name: str, providers: Collection[str] | None, *, level: int | None = None
    ) -> Self:
        """Replace a pass's allowlist, at one level or at both. None admits every provider."""
        admitted = None if providers is None else set(map(names.resolve, providers))
        for each in self._named(name):
            if level in (None, each.level):
                self._passes[self._passes.index(each)] = dataclasses.replace(
                    each, providers=admitted
                )
        return self

    def select(
        self, level: int, only: Collection[str] = (), skip: Collection[str] = ()
    ) -> "Pipeline":
        if level not in (1, 2):
            raise OptionError(f"the level is 1 or 2, not {level!r}")
        wanted = [each for name in only for each in self._named(name)]
        return Pipeline(
            each
            for each in Pipeline(self._passes).remove(*skip).passes
            if each.level <= level
            and (not only or each.name in ALWAYS or each.name in {w.name for w in wanted})
        )

    def before(self, stage: Stage) -> "Pipeline":
        return Pipeline(each for each in self._passes if each.runs_in < stage)

    def for_one_form(self, workspace: Workspace) -> "Pipeline":
        """Leave `DecodeBranching` for later, and with it whatever would stand in its way."""
        branching = [each for each in self._passes if each.name == "DecodeBranching"]
        is_due = any(step_of(Editor(workspace, each)) for each in branching)
        kept = (each for each in self._passes if each not in branching)
        return Pipeline(each for each in kept if not is_due or each.name not in _FOR_ONE_KERNEL)

    def load(self, workspace: Workspace) -> None:
        for each in self._passes:
            if each.name in ON_LOADING:
                _plan(workspace, each, [])

    def run(self, workspace: Workspace, progress: Progress = lambda _: None) -> None:
        """Run the stages in order, and again until nothing changes, so that a rerun is idle."""
        journal = workspace.journal
        for number in range(_MAX_ROUNDS):
            done = len(journal.steps)
            journal.forget_refusals({each.name for each in self._passes})
            _round(
                workspace, [each for each in self._passes if each.repeats or not number], progress
            )
            if len(journal.steps) == done:
                return
            workspace.is_current = False
        raise unsettled(journal.steps[done:])

    def _named(self, name: str) -> list[Pass]:
        found = [each for each in self._passes if each.name.lower() == name.lower()]
        if not found:
            raise unknown("pass", name, (each.name for each in self._passes))
        return found


def lower_attention(workspace: Workspace) -> None:
    """The internal operator must not reach a file, whichever passes a pipeline has."""
    _round(workspace, [built_in()["AttentionLowering"]], lambda _: None)


def _round(workspace: Workspace, passes: list[Pass], progress: Progress) -> None:
    cleanups: list[Pass] = []
    for (stage, _), group in groupby(passes, lambda each: (each.runs_in, each.plan)):
        progress(stage.name.lower())
        first, *rest = group
        if first.plan is not None:
            _plan(workspace, first, cleanups)
            continue
        driver = Driver(workspace, [*cleanups, first, *rest])
        roots = [rule.pattern.roots for each in (first, *rest) for rule in each.rules]
        kinds = frozenset().union(*filter(None, roots))
        if None in roots or any(map(workspace.kinds.get, kinds)):
            driver.run(node for node in workspace.positions if None in roots or kind(node) in kinds)
        cleanups += [each for each in (first, *rest) if each.tidies]


def _plan(workspace: Workspace, by: Pass, cleanups: list[Pass]) -> None:
    """Run a planner, and tidy up after it, for as long as it finds something to do."""
    assert by.plan is not None
    steps = workspace.journal.steps
    for _ in range(len(workspace.model.graph) + _MAX_ROUNDS):
        done, editor = len(steps), Editor(workspace, by)
        by.plan(editor)
        if len(steps) == done:
            return
        if cleanups or workspace.is_current:
            driver = Driver(workspace, cleanups)
            driver.run(list(workspace.positions) if editor.disturbed is None else editor.disturbed)
        if not (by.repeats and cleanups):
            return
    raise unsettled(steps[done:])


def _production() -> Iterator[Pass]:
    """Put each of our passes together from its file, its place in the order and its allowlist."""
    defined, tables = built_in(), {1: allowlists.LEVEL_1, 2: allowlists.LEVEL_2}
    placed = [
        (1 if stage <= Stage.RECOGNIZE else 2, name, stage)
        for stage, in_stage in ORDER.items()
        for name in in_stage
    ]
    listed = {(level, name) for level, table in tables.items() for name in table}
    if strays := listed ^ {each[:2] for each in placed}:
        raise LookupError(f"{min(strays)[1]} needs a line both in allowlists.py and in pipeline.py")
    if absent := defined.keys() ^ {name for _, name in listed}:
        raise LookupError(f"{min(absent)} needs a file, and lines in allowlists.py and pipeline.py")
    for level, name, stage in placed:
        if defined[name].providers is not None or defined[name].stage is not None:
            raise LookupError(f"{name} must leave its allowlist and its stage to those two files")
        yield dataclasses.replace(
            defined[name], level=level, providers=tables[level][name], stage=stage
        )


def _installed() -> Iterable[Pass]:
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda each: each.name):
        try:
            yield entry.load()
        except (ImportError, AttributeError) as error:
            raise OptionError(f"cannot load the pass {entry.value}: {error}") from error
