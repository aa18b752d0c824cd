"""`--graph-capture` with `--assume no-padding`: one captured step that serves every position.

A captured graph has fixed sizes. So the cache gets a fixed capacity and is bound in place, and its
attention learns from `position_ids` how much of it is filled.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir

from fusions import conventions
from fusions.analysis.assumptions import dim_name
from fusions.analysis.operators import GQA
from fusions.errors import OptionError
from fusions.fixed_sizes import fix_sizes
from fusions.generation import no_padding
from fusions.graph import Type, kind, label, operands, producer, uses
from fusions.pipeline import Pipeline
from fusions.providers.target import Target
from fusions.rewrite import Editor, Match, Pass, Replacement, Stage
from fusions.rewrite.journal import Journal
from fusions.rewrite.reshaping import expand, reshape
from fusions.rewrite.workspace import Liberties, Workspace

_CAPTURE = "to capture decoding"


def prepare(
    model: ir.Model,
    target: Target,
    pipeline: Pipeline,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
) -> None:
    """Fuse while the cache's length is still open, which shows what depends on it. Then fix it."""
    pasts, positions = conventions.pasts(model), conventions.tokens(model, conventions.POSITIONS)
    name = dim_name(pasts[0].shape[2]) if pasts[0].shape else None
    if positions is None or name is None or name not in dims:
        raise OptionError(
            f"{_CAPTURE}, the model needs an input position_ids, and --dim {name or 'NAME'}=N "
            "must give its cache a capacity"
        )
    fix_sizes(model, {key: length for key, length in dims.items() if key != name}, shapes)
    if not positions.shape or positions.shape[1] != 1 or not positions.shape.is_static():
        raise OptionError(f"{_CAPTURE}, --dim must fix the batch, and one new token")
    free = dataclasses.replace(target, graph_capture=False, cpu_fallback=True, enable_int64=False)
    workspace = Workspace(model, free, Journal(), Liberties(checks=True))
    pipeline.load(workspace)
    workspace.refresh()
    no_padding.substitute(workspace, spared=[conventions.POSITIONS])
    pipeline.before(Stage.BRANCH).run(workspace)
    editor = Editor(workspace, Pass("CapturedDecoding", "", fuses=False, moves=True))
    for node in editor.nodes(GQA):
        editor.apply(node, partial(_at_position, positions=positions, capacity=dims[name]))
    workspace.sweep_up()
    for value in (*pasts, *filter(None, [conventions.tokens(model, conventions.MASK)])):
        for reader in (node for node, _ in uses(value) if kind(node) != GQA):
            raise OptionError(
                f"{_CAPTURE}, only GroupQueryAttention may depend on the length of the cache, but "
                f"{label(reader)!r} ({reader.op_type}) reads {value.name!r}"
            )
    fix_sizes(model, {name: dims[name]}, {})
    _declare_capacity(model, dims[name])


def _at_position(m: Match, positions: ir.Value, capacity: int) -> Replacement:
    site = m.site()
    tables = {
        name: expand(m, operands(spread)[0], (capacity, m.shape(spread.outputs[0])[1]))
        for name in ("cos_cache", "sin_cache")
        if (spread := producer(site.operand(name), "Expand"))
    }
    results = m.copy_all(
        m.root,
        seqlens_k=m.cast(reshape(m, positions, m.shape(positions)[:1]), Type.INT32),
        total_sequence_length=m.constant(capacity, Type.INT32),
        **tables,
    )
    return dict(zip(m.root.outputs, results))


def _declare_capacity(model: ir.Model, capacity: int) -> None:
    """Each present is its past. The mask is no longer read."""
    model.metadata_props[conventions.CAPACITY] = str(capacity)
    for node in (node for node in model.graph if kind(node) == GQA):
        for past, present in zip(node.inputs[3:5], node.outputs[1:]):
            present.shape = past.shape if past else None
    if (mask := conventions.tokens(model, conventions.MASK)) and mask.shape:
        mask.shape = ir.Shape([mask.shape[0], capacity])
