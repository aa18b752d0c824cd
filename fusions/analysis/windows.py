"""Output shapes of convolution, pooling and resizing, rounded as ONNX Runtime rounds them.

onnx's own inference differs from it for all of these.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Shape, Unknowable
from fusions.analysis.fact import Site, normalize, paired, register
from fusions.graph import array

WINDOW_RULES: dict[str, Callable[[Site], list[Shape | None]]] = {}

_rule = partial(register, WINDOW_RULES)


class Window(NamedTuple):
    """How an operator moves along one spatial axis."""

    length: Dim
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def travel(self) -> Dim:
        """How far the window can move from its first place."""
        return self.length + self.before + self.after - self.reach


def pads_itself(site: Site) -> bool:
    return str(site.attribute("auto_pad", "")).startswith("SAME")


def windows(site: Site) -> list[Window]:
    """Read a convolution or a pooling. Where it pads by itself, the padding is given as 0."""
    space = site.shape()[2:]
    count = len(space)
    kernel = site.attribute("kernel_shape") or dims.static(site.shape(1)[2:])
    explicit = site.attribute("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (explicit and site.attribute("pads")) or [0] * 2 * count
    steps = [site.attribute(name) or [1] * count for name in ("strides", "dilations")]
    columns = [space, kernel or (), *steps, pads[:count], pads[count:]]
    if not count or any(len(column) != count for column in columns) or min(steps[0]) < 1:
        raise Unknowable
    return [Window(*row) for row in zip(*columns)]


def padded_windows(site: Site) -> list[Window]:
    """Like `windows`, with the padding that `auto_pad` or `output_shape` amounts to."""
    found, wanted = windows(site), site.attribute("output_shape")
    if not wanted and not pads_itself(site):
        return found
    extras = site.attribute("output_padding") or [0] * len(found)
    ends = wanted[-len(found) :] if wanted else [None] * len(found)

    def padded(window: Window, extra: int, end: int | None) -> Window:
        length, stride = window.length, window.stride
        if site.node.op_type != "ConvTranspose":
            if (
                window.dilation > 1
            ):  # The runtime leaves it out of the padding, unlike the standard.
                raise Unknowable
            excess = (_same_length(site, window) - 1) * stride + window.reach - length
        else:
            excess = (length - 1) * stride + extra + window.reach - (end or length * stride)
        if not isinstance(excess, int):
            raise Unknowable
        total = max(excess, 0)
        before = total // 2 if site.attribute("auto_pad") == "SAME_UPPER" else total - total // 2
        return window._replace(before=before, after=(excess if end else total) - before)

    return [padded(*each) for each in paired(found, extras, ends)]


def starts_inside(site: Site, window: Window) -> bool:
    """Return whether, with `ceil_mode`, the last window is sure to start before the end padding.
    Releases differ on one that does not."""
    return window.reach - window.after >= window.stride or site.sizes.at_most(
        moves_rounded_up(site, window) * window.stride + 1, window.length + window.before
    )


def moves_rounded_up(site: Site, window: Window) -> Dim:
    return site.sizes.floordiv(window.travel + (window.stride - 1), window.stride)


def resized_axes(site: Site) -> list[int]:
    rank = len(site.shape())
    return [normalize(axis, rank) for axis in site.attribute("axes") or range(rank)]


def _same_length(site: Site, window: Window) -> Dim:
    return site.sizes.floordiv(window.length + (window.stride - 1), window.stride)


@_rule("Conv", "ConvInteger", "com.microsoft.FusedConv")
def _conv(site: Site) -> list[Shape | None]:
    def length(window: Window) -> Dim | None:
        if pads_itself(site):
            return _same_length(site, window) if window.dilation == 1 else None
        site.sizes.learn(window.length, low=window.reach - window.before - window.after)
        site.sizes.learn(found := site.sizes.floordiv(window.travel, window.stride) + 1, low=1)
        return found

    lengths = map(length, windows(site))
    return [site.named([site.length(0, 0), site.length(1, 0), *lengths])]


@_rule("ConvTranspose")
def _conv_transpose(site: Site) -> list[Shape | None]:
    found = windows(site)
    extras = site.attribute("output_padding") or [0] * len(found)
    if len(extras) != len(found):
        raise Unknowable
    lengths = [
        None
        if pads_itself(site) or site.attribute("output_shape")
        else (w.length - 1) * w.stride + extra + w.reach - w.before - w.after
        for w, extra in zip(found, extras)
    ]
    channels = site.length(1, 1) * site.attribute("group", 1)
    return [site.named([site.length(0, 0), channels, *lengths])]


@_rule("MaxPool", "AveragePool", "LpPool")
def _pool(site: Site) -> list[Shape | None]:
    def length(window: Window) -> Dim | None:
        site.sizes.learn(window.length, low=1)
        if pads_itself(site):
            plain = window.dilation == 1 and not site.flag("ceil_mode")
            return _same_length(site, window) if plain else None
        if not site.sizes.at_most(1 - window.stride, window.travel):
            return None
        if not site.flag("ceil_mode"):  # The runtime divides towards zero.
            return site.sizes.floordiv(site.sizes.maximum(window.travel, 0), window.stride) + 1
        return moves_rounded_up(site, window) + 1 if starts_inside(site, window) else None

    shape = site.named([*site.shape()[:2], *map(length, windows(site))])
    return [shape, shape]


@_rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(site: Site) -> list[Shape | None]:
    return [tuple(dim if axis < 2 else 1 for axis, dim in enumerate(site.shape()))]


@_rule("Resize", "Upsample")
def _resize(site: Site) -> list[Shape | None]:
    shape: list[Dim | None] = list(site.shape())
    axes = resized_axes(site)
    lengths = list(_resized(site, axes))
    for index, axis in enumerate(axes):
        shape[axis] = lengths[index] if len(lengths) == len(axes) else None
    return [site.named(shape)]


def _resized(site: Site, axes: list[int]) -> Iterator[Dim | None]:
    if (sizes := site.fact("sizes")) is not None and sizes.shape != (0,):
        if site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            yield from sizes.items or ()
        return
    scales = array(site.operand("scales")) if site.has("scales") else site.attribute("scales")
    if scales is None or site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return
    for axis, scale in zip(axes, np.asarray(scales, np.float32).ravel()):
        length = site.shape()[axis]
        if not 0 < scale < 2**20:
            yield None
        elif isinstance(length, int):
            yield int(scale * np.float32(length))  # In fp32, where 10 * 0.7 is 7.
        else:
            yield length * int(scale) if scale == int(scale) else None
