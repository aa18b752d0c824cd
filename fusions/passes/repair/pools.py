"""Other forms of pooling and resizing."""

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.dims import Unknowable
from fusions.analysis.evaluate import CannotEvaluate, evaluate
from fusions.analysis.fact import Site
from fusions.analysis.windows import Window, padded_windows, resized_axes
from fusions.graph import Array, Type, array, attributes, initializer, is_used
from fusions.passes.repair.convolutions import movement
from fusions.passes.repair.pieces import Outputs, padded
from fusions.rewrite import Match
from fusions.rewrite.reshaping import expand, transpose

_LARGEST_TABLE = 1 << 22


def row_major(m: Match, node: Site) -> Outputs:
    return None if node.result("Indices") else m.copy(node.node, storage_order=None)


def _overhangs(m: Match, node: Site, found: list[Window]) -> list[int]:
    """Return how far the last window reaches past the padding under `ceil_mode`."""
    if not node.flag("ceil_mode"):
        return [0] * len(found)
    lengths = dims.static(m.shape(node.node.outputs[0])[2:])
    travels = dims.static(each.travel for each in found)
    if lengths is not None and travels is not None:
        return [max((n - 1) * w.stride - t, 0) for n, w, t in zip(lengths, found, travels)]
    inside = all(each.reach - each.after >= each.stride for each in found)
    m.require(inside, "the last window may lie wholly in the padding")
    return [each.stride - 1 for each in found]


def floor_mode(m: Match, node: Site) -> Outputs:
    if any(map(is_used, node.node.outputs[1:])):
        return None
    image, found = node.value("X"), padded_windows(node)
    wider = [w._replace(after=w.after + n) for w, n in zip(found, _overhangs(m, node, found))]
    settings = {"ceil_mode": None, "outputs": 1}
    if wider == found:
        return m.copy(node.node, **settings)
    if node.node.op_type == "MaxPool" and any(each.after >= each.size for each in wider):
        image = padded(m, image, _ends(wider), -np.inf)
        wider = [each._replace(before=0, after=0) for each in wider]
    elif node.flag("count_include_pad") and wider != found:
        image, settings["count_include_pad"] = padded(m, image, _ends(found)), 0
        wider = [w._replace(before=0, after=w.after - old.after) for w, old in zip(wider, found)]
    if any(each.after >= each.size for each in wider):
        return None
    moves = movement(wider) | {"dilations": node.attribute("dilations")}
    return m.copy(node.node, image, **moves, **settings)


def _ends(found: list[Window]) -> dict[int, tuple[int, int]]:
    return {axis: (each.before, each.after) for axis, each in enumerate(found, 2)}


def average_as_conv(m: Match, node: Site) -> Outputs:
    """Add up each window, and divide by what the same sum gives for an image of ones."""
    found, dtype = padded_windows(node), node.dtype().numpy()
    wider = [w._replace(after=w.after + n) for w, n in zip(found, _overhangs(m, node, found))]
    kernel = np.ones([1, 1, *(each.size for each in found)], dtype)
    share, channels = kernel / kernel.size, node.fixed(0, 1)
    sums = m.op.Conv(node.value("X"), share.repeat(channels, 0), group=channels, **movement(wider))
    lengths = [each.length for each in found]
    if node.flag("count_include_pad"):
        lengths = [each.length + each.before + each.after for each in found]
        wider = [w._replace(before=0, after=w.after - old.after) for w, old in zip(wider, found)]
    ones = expand(m, m.constant(np.ones((), dtype)), (1, 1, *lengths))
    return m.op.Div(sums, m.op.Conv(ones, share, **movement(wider)))


def global_as_reduction(m: Match, node: Site) -> Outputs:
    reduction = "ReduceMax" if node.node.op_type == "GlobalMaxPool" else "ReduceMean"
    return m.emit(reduction, node.value("X"), axes=list(range(2, len(node.shape()))))


def every_scale(m: Match, node: Site) -> Outputs:
    scales = np.ones(len(node.shape()), np.float32)
    if node.has("roi") or (given := array(node.operand("scales"))) is None:
        return None
    scales[resized_axes(node)] = given
    return m.copy(node.node, scales=scales, axes=None)


def axis_by_axis(m: Match, node: Site) -> Outputs:
    """Resizing is linear and treats each axis by itself, so resizing an identity gives a table."""
    result, is_nearest = node.value("X"), node.attribute("mode", "nearest") == "nearest"
    if not (is_nearest or node.dtype().is_floating_point()):
        return None
    inside = None
    for axis, table in _tables(m, node):
        covered = np.abs(table).sum(0) > 0
        if not covered.all():
            flags = np.expand_dims(covered, tuple(range(1, len(node.shape()) - axis)))
            inside = flags if inside is None else inside & flags
        if is_nearest:
            result = m.op.Gather(result, table.argmax(0), axis=axis)
        else:
            order = list(range(len(node.shape())))
            order[axis], order[-1] = order[-1], axis
            product = m.op.MatMul(transpose(m, result, order), table.astype(node.dtype().numpy()))
            result = transpose(m, product, order)
    if inside is None:
        return result
    outside = m.constant(node.attribute("extrapolation_value", 0.0), node.dtype())
    return m.op.Where(inside, result, outside)


def _tables(m: Match, node: Site) -> list[tuple[int, Array]]:
    """Return a matrix of old by new positions for each axis that changes."""
    axes, scales = resized_axes(node), array(node.operand("scales"))
    factors = [] if scales is None else scales.tolist()
    sizes = () if factors else node.items("sizes")
    regions = [(0, 1)] * len(axes)
    if node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        regions = list(zip(*m.weight(node.operand("roi")).numpy().reshape(2, -1).tolist()))
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    found = []
    for index, (axis, (start, end)) in enumerate(zip(axes, regions)):
        length = node.length(0, axis)
        keeps = sizes[index] == length if sizes else factors[index] == 1
        if keeps and (start, end) == (0, 1) and policy == "stretch":
            continue
        count = m.fixed(length, "size of the image")
        arguments: dict[str, Array] = {"X": np.eye(count, dtype=np.float32)}
        arguments["roi"] = np.array([0, start, 1, end], np.float32)
        if not sizes:
            arguments["scales"] = np.array([1, factors[index]], np.float32)
        elif policy == "stretch":
            arguments["sizes"] = np.array([count, dims.number(sizes[index])])
        else:
            ratios = [dims.number(n) / node.fixed(0, at) for at, n in zip(axes, sizes)]
            scale = np.float32(min(ratios) if policy == "not_larger" else max(ratios))
            m.require(count * scale % 1 == 0, "it rounds a size to keep the aspect ratio")
            arguments["scales"] = np.array([1, scale], np.float32)
        m.require(count * count <= _LARGEST_TABLE, "its table would be too large")
        found.append((axis, _resized(m, node, arguments)))
    return found


def _resized(m: Match, node: Site, arguments: dict[str, Array]) -> Array:
    if node.signature.since == 11:
        arguments.setdefault("scales", np.zeros(0, np.float32))
    inputs: list[ir.Value | None] = [
        initializer(name, ir.tensor(arguments[name], Type.from_numpy(arguments[name].dtype)))
        if name in arguments
        else None
        for name in node.signature.positions
    ]
    dropped = ("axes", "keep_aspect_ratio_policy", "extrapolation_value")
    settings = {k: v for k, v in attributes(node.node).items() if k not in dropped}
    small = ir.node("Resize", inputs, settings, outputs=[ir.Value(name="table")])
    try:
        return evaluate([small], m.facts.model)[0]
    except CannotEvaluate as reason:
        m.note(f"A Resize was not repaired: {reason}.")
        raise Unknowable from reason
