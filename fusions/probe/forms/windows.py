"""Convolution, pooling and resizing."""

import math
from typing import Any

from fusions.graph import Type
from fusions.probe.case import Case
from fusions.probe.draft import Draft, Twist
from fusions.probe.forms.table import form
from fusions.providers.hazard import fused

_AUTOMATIC = ("VALID", "SAME_UPPER", "SAME_LOWER")
_ACTIVATIONS = {"Relu": None, "Sigmoid": None, "Tanh": None, "LeakyRelu": [0.25]}
_ACTIVATIONS |= {"Clip": [-0.5, 1.0], "HardSigmoid": [0.25, 0.5]}


def _space(d: Draft) -> int:
    """Return the number of spatial axes."""
    return (2, 1, 3, 4)[d.dice.weighted((6, 3, 1.5, 0.1))]


def _window(d: Draft) -> tuple[list[int], list[int], dict[str, Any]]:
    """Return an image's size, a kernel's size, and the attributes that say how it moves."""
    dice, axes = d.dice, range(_space(d))
    is_pool = "Pool" in d.op
    sizes = (1, 2, 3, 3, 5, 7) if len(axes) < 3 and d.twist is not Twist.MANY_ROWS else (1, 2, 3)
    kernel = [1 for _ in axes] if dice.chance(0.2) else [dice.among(sizes) for _ in axes]
    strides = [dice.between(1, 3) for _ in axes] if dice.chance() else None
    dilates = d.takes("dilations") and dice.chance(0.25)
    dilations = [dice.between(1, 3) for _ in axes] if dilates else None
    automatic = dice.among(_AUTOMATIC) if not dilates and dice.chance(0.25) else None
    pads = None
    if not automatic and dice.chance(0.6):
        pads = [dice.between(0, min(2, size - 1) if is_pool else 2) for size in kernel * 2]
        style = dice.pick("any", "even", "even", "at the ends")
        ends = pads[len(axes) :]
        pads = {"any": pads, "even": ends * 2, "at the ends": [0 for _ in axes] + ends}[style]
    reaches = [(size - 1) * step + 1 for size, step in zip(kernel, dilations or [1 for _ in axes])]
    is_tight = dice.chance(0.1)
    longest = {1: 129, 2: 17}.get(len(axes), 4)
    image = [reach if is_tight else reach - 1 + d.length(longest) for reach in reaches]
    settings = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": automatic}
    return image, kernel, settings | {"kernel_shape": kernel if is_pool else dice.maybe(kernel)}


def _channels(d: Draft) -> tuple[int, int, int]:
    """Return the number of groups, and the channels that each reads and writes."""
    style = d.dice.pick("whole", "whole", "whole", "depthwise", "grouped")
    if style == "whole":
        return 1, d.length(129), d.length(65)
    if style == "depthwise":
        return d.length(33, least=2), 1, d.dice.pick(1, 1, 2, 4)
    return d.dice.between(2, 4), d.length(12), d.length(12)


@form("Conv", variety=12)
@form(fused("FusedConv"), variety=2)
def _conv(d: Draft) -> Case:
    image, kernel, settings = _window(d)
    groups, reads, writes = _channels(d)
    activation = d.dice.among(_ACTIVATIONS) if d.takes("activation") else None
    size = math.sqrt(3 / (reads * math.prod(kernel)))
    return d.node(
        d.data([d.rows(3), groups * reads, *image], large=100 if activation is None else 1),
        d.weight([groups * writes, reads, *kernel], -size, size),
        d.weight([groups * writes]) if d.dice.chance() else None,
        group=groups if groups > 1 else None,
        activation=activation,
        activation_params=_ACTIVATIONS.get(activation or ""),
        **settings,
    )


@form("ConvTranspose", variety=8)
def _conv_transpose(d: Draft) -> Case:
    image, kernel, settings = _window(d)
    groups, reads, writes = _channels(d)
    reads, writes = min(reads, 33), min(writes, 17)
    strides = settings["strides"] or [1 for _ in image]
    if d.dice.chance(0.3):
        settings["output_padding"] = [d.dice.between(0, stride - 1) for stride in strides]
    if not settings["pads"] and not settings["dilations"] and d.dice.chance(0.15):
        whole = [(n - 1) * stride + size for n, stride, size in zip(image, strides, kernel)]
        settings["output_shape"] = [max(1, length - d.dice.between(0, 2)) for length in whole]
    return d.node(
        d.data([d.rows(3), groups * reads, *image]),
        d.weight([groups * reads, writes, *kernel]),
        d.weight([groups * writes]) if d.dice.chance() else None,
        group=groups if groups > 1 else None,
        **settings,
    )


@form("LpPool", variety=2)
@form("MaxPool", "AveragePool", variety=6)
def _pool(d: Draft) -> Case:
    image, _, settings = _window(d)
    large = d.dice.pick(100, 20_000 if d.dtype == Type.FLOAT16 else 1e6)
    return d.node(
        d.data([d.rows(3), d.length(17), *image], large=large),
        outputs=2 if d.takes("storage_order") and d.dice.chance(0.08) else 1,
        ceil_mode=d.dice.maybe(1, 0.3),
        count_include_pad=d.dice.maybe(1),
        storage_order=d.dice.maybe(1, 0.08),
        p=d.dice.pick(None, 1, 3) if d.takes("p") else None,
        **settings,
    )


@form("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", variety=2)
def _global_pool(d: Draft) -> Case:
    space = _space(d)
    image = [d.length({1: 1025, 2: 129}.get(space, 9)) for _ in range(space)]
    large = d.dice.pick(100, 20_000 if d.dtype == Type.FLOAT16 else 1e6)
    return d.node(d.data([d.rows(3), d.length(17), *image], large=large))


_COORDINATES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
_ROUNDINGS = (None, "floor", "ceil", "round_prefer_ceil")


@form("Resize", variety=10)
def _resize(d: Draft) -> Case:
    dice, space = d.dice, min(_space(d), 3)
    blends = ["linear", *(["cubic"] if d.opset > 10 and space == 2 else [])]
    mode = dice.pick("nearest", *(blends if d.is_float else []))  # Rounding decides an integer.
    lead = [] if space > 1 and dice.chance(0.1) else [d.rows(3), d.length(9)]
    shape = [*lead, *(d.length(17 if space < 3 else 5) for _ in range(space))]
    changed = range(len(lead), len(shape))
    axes = list(changed) if d.takes("axes") and dice.chance(0.2) else None
    settings: dict[str, Any] = {"axes": axes, "mode": mode}
    listed = axes or range(len(shape))
    if d.takes("sizes") and dice.chance():
        settings["sizes"] = [d.length(24) if at in changed else shape[at] for at in listed]
        policy = dice.pick(None, "not_larger", "not_smaller") if axes else None
        settings["keep_aspect_ratio_policy"] = policy
        settings["scales"] = d.given([], Type.FLOAT) if d.opset < 13 else None
    else:
        factors = (2.0, 1.0, 0.5, 3.0, 1.5, 0.7, 4.0)
        settings["scales"] = [dice.among(factors) if at in changed else 1.0 for at in listed]
    extra = ["half_pixel_symmetric"] if d.opset >= 19 else []
    coordinates = dice.pick(*_COORDINATES, *_COORDINATES, *extra, "tf_crop_and_resize")
    if coordinates == "tf_crop_and_resize":
        ends = ((0.15, 0.0), (dice.pick(0.85, 1.25), 1.0))
        settings["roi"] = [a if at in changed else b for a, b in ends for at in listed]
        settings["extrapolation_value"] = dice.maybe(3.0)
    elif d.opset < 13:
        settings["roi"] = d.given([], Type.FLOAT)
    if mode == "nearest":
        settings["nearest_mode"] = dice.among(_ROUNDINGS)
    else:
        settings["antialias"] = dice.maybe(1, 0.1)
    if mode == "cubic":
        settings |= {"cubic_coeff_a": dice.maybe(-0.5), "exclude_outside": dice.maybe(1, 0.3)}
    return d.node(d.data(shape), coordinate_transformation_mode=coordinates, **settings)
