"""Other forms of Conv and ConvTranspose."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.analysis import dims
from fusions.analysis.fact import Site
from fusions.analysis.windows import Window, padded_windows, pads_itself, windows
from fusions.passes.repair.pieces import Outputs, cropped, padded, refitted
from fusions.rewrite import Match
from fusions.rewrite.reshaping import reshape, transpose

_VECTOR = 4


def movement(found: Sequence[Window]) -> dict[str, Any]:
    """Return every attribute that says how a window moves."""
    return {
        "kernel_shape": [each.size for each in found],
        "strides": [each.stride for each in found],
        "dilations": [each.dilation for each in found],
        "pads": [each.before for each in found] + [each.after for each in found],
        "auto_pad": None,
    }


def spelt_out(m: Match, node: Site) -> Outputs:
    if node.node.op_type != "ConvTranspose":
        return m.copy(node.node, kernel_shape=[each.size for each in windows(node)])
    found = padded_windows(node)
    fits = all(each.after >= 0 for each in found)
    return m.copy(node.node, **movement(found), output_shape=None) if fits else None


def explicit_padding(m: Match, node: Site) -> Outputs:
    return m.copy_all(node.node, pads=movement(padded_windows(node))["pads"], auto_pad=None)


def separate_padding(m: Match, node: Site) -> Outputs:
    """Under `VALID` the runtime does not fold the Pad back in."""
    ends = {axis: (each.before, each.after) for axis, each in enumerate(padded_windows(node), 2)}
    return m.copy(node.node, padded(m, node.value("X"), ends), pads=None, auto_pad="VALID")


def dilated(m: Match, node: Site) -> Outputs:
    """The CPU rejects dilations together with `SAME`, which adds no padding here."""
    padding = None if pads_itself(node) else node.attribute("auto_pad")
    return m.copy(node.node, dilations=[2] * (len(node.shape("W")) - 2), auto_pad=padding)


def more_channels(m: Match, node: Site) -> Outputs:
    ends = {1: (0, -node.fixed("W", 1) % _VECTOR)}
    return m.copy(node.node, *(padded(m, node.value(name), ends) for name in "XW"))


def wider_groups(m: Match, node: Site) -> Outputs:
    groups = node.count("group")
    each = node.fixed("W", 0) // groups
    wide = each + -each % _VECTOR
    kept = np.arange(groups)[:, None] * wide + np.arange(each)
    repeating = np.arange(groups)[:, None] * each + np.arange(wide) % each
    operands = {
        name: m.op.Gather(v, repeating.ravel()) for name in "WB" if (v := node.operand(name))
    }
    if node.has("Z"):
        return None
    return m.op.Gather(m.copy(node.node, **operands), kept.ravel(), axis=1)


def fewer_axes(m: Match, node: Site) -> Outputs:
    """The first axis of the image joins the batch, once for each layer of the kernel."""
    depth, *rest = padded_windows(node)
    batch, channels, layers, *others = m.shape(node.node.outputs[0])
    image = padded(m, node.value("X"), {2: (depth.before, depth.after)})
    turn = (0, 2, 1, *range(3, len(rest) + 3))
    terms = []
    for at in range(depth.size):
        start, stop = at * depth.dilation, (at + 1 - depth.size) * depth.dilation
        taken = _every(m, cropped(m, image, {2: (start, -stop)}), depth.stride)
        flat = (batch * layers, *m.shape(image)[1:2], *m.shape(image)[3:])
        kernel = m.op.Gather(node.value("W"), np.array(at), axis=2)
        bias = None if at else node.operand("B")
        source = reshape(m, transpose(m, taken, turn), flat)
        terms.append(
            m.op.Conv(source, kernel, bias, group=node.attribute("group"), **movement(rest))
        )
    total = functools.reduce(m.op.Add, terms)
    return transpose(m, reshape(m, total, (batch, layers, channels, *others)), turn)


def _every(m: Match, image: ir.Value, stride: int) -> ir.Value:
    if stride == 1:
        return image
    return m.op.Gather(image, np.arange(0, m.fixed(m.shape(image)[2], "depth"), stride), axis=2)


def cropped_afterwards(m: Match, node: Site) -> Outputs:
    found = padded_windows(node)
    whole = m.copy(
        node.node,
        B=None,
        **movement([each._replace(before=0, after=0) for each in found]),
        output_shape=None,
        output_padding=None,
    )
    extras = node.attribute("output_padding") or [0] * len(found)
    ends = {at: (-w.before, extra - w.after) for at, (w, extra) in enumerate(zip(found, extras), 2)}
    result = refitted(m, whole, ends)
    if (bias := node.operand("B")) is None:
        return result
    return m.op.Add(result, m.op.Unsqueeze(bias, axes=list(range(1, len(found) + 1))))


def transposed_as_conv(m: Match, node: Site) -> Outputs:
    """Spread the image out with zeros, and convolve it with the mirrored kernel."""
    found, groups = padded_windows(node), node.attribute("group", 1)
    extras = node.attribute("output_padding") or [0] * len(found)
    image, kernel, ends = node.value("X"), node.value("W"), {}
    for axis, (each, extra) in enumerate(zip(found, extras), 2):
        image = _spread(m, image, axis, each.stride)
        kernel = m.op.Gather(kernel, np.arange(each.size)[::-1].copy(), axis=axis)
        ends[axis] = each.reach - 1 - each.before, each.reach - each.after + extra - each.stride
    reads, writes, *sizes = m.shape(kernel)
    reads = dims.number(reads) // groups
    kernel = reshape(m, kernel, (groups, reads, writes, dims.product(sizes)))
    kernel = reshape(m, transpose(m, kernel, (0, 2, 1, 3)), (groups * writes, reads, *sizes))
    moves = movement([each._replace(stride=1, before=0, after=0) for each in found])
    moves |= {"auto_pad": "VALID", "pads": None}
    return m.op.Conv(refitted(m, image, ends), kernel, node.operand("B"), group=groups, **moves)


def _spread(m: Match, image: ir.Value, axis: int, stride: int) -> ir.Value:
    """Put `stride - 1` zeros after each element."""
    shape = list(m.shape(image))
    shape[axis] *= stride
    apart = padded(m, m.op.Unsqueeze(image, axes=[axis + 1]), {axis + 1: (0, stride - 1)})
    return image if stride == 1 else reshape(m, apart, shape)
