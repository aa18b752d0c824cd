"""Known faults and limits of kernels.

The driver emits no node that has one, `explain` reports nodes that do, and a test reproduces
each, so that a runtime release which fixes one is noticed.
"""

import dataclasses
import math
from collections.abc import Callable, Collection

import onnx_ir as ir

from fusions.analysis.dims import Dim
from fusions.analysis.fact import Site, Unknowable
from fusions.analysis.facts import Facts
from fusions.analysis.operators import REDUCTIONS, RESHAPES
from fusions.graph import MICROSOFT, result
from fusions.providers.names import CPU, JS, WEBGPU
from fusions.providers.target import Target

Condition = Callable[[Site, Target], object]


@dataclasses.dataclass(frozen=True)
class Hazard:
    name: str
    providers: Collection[str]
    ops: Collection[str]
    silent: bool
    """Whether it gives wrong values, rather than an error."""
    effect: str
    applies: Condition


HAZARDS: list[Hazard] = []
FLASH_QUERIES = 32
BINDING_BYTES = 128 << 20
"""The largest buffer that every WebGPU adapter can bind."""

_MHA, _GQA, _PACKED = "MultiHeadAttention", "GroupQueryAttention", "Attention"
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


def hazards(
    node: ir.Node, provider: str | None, target: Target, facts: Facts, graph: ir.Graph | None = None
) -> list[Hazard]:
    """Return the hazards that a node has on a provider.

    People say "webgpu" for both web backends, so JSEP's silent faults count for it too.
    """
    found = []
    op = node.op_type if node.domain == MICROSOFT else f"onnx.{node.op_type}"
    for each in HAZARDS:
        twin = provider == WEBGPU and JS in each.providers and each.silent
        if op in each.ops and (provider in each.providers or twin):
            site = facts.site(node, graph)
            try:
                if site is not None and each.applies(site, target):
                    found.append(each)
            except (Unknowable, IndexError, TypeError):
                continue
    return found


def _hazard(providers: Collection[str], *ops: str, silent: bool) -> Callable[[Condition], None]:
    def enter(condition: Condition) -> None:
        name = condition.__name__.strip("_").replace("_", "-")
        effect = " ".join((condition.__doc__ or "").split())
        HAZARDS.append(Hazard(name, providers, ops, silent, effect, condition))

    return enter


def _has_odd_heads(site: Site) -> bool:
    width = site.shape()[-1]
    return isinstance(width, int) and bool(width % (4 * site.attribute("num_heads")))


def _result_width(site: Site) -> Dim:
    values = site.shape(2)
    return values[1] * values[3] if len(values) == 4 else values[2]


@_hazard({WEBGPU}, _MHA, _GQA, _PACKED, silent=True)
def _flash_long_query(site: Site, target: Target) -> bool:
    """From 32 query tokens up, the flash kernel gives wrong values on adapters other than
    NVIDIA's and Apple's."""
    if target.adapter != "any" or (site.node.op_type == _MHA and result(site.node, 3)):
        return False
    query = site.fact(0)
    return not (query and query.shape and site.sizes.at_most(query.shape[1], FLASH_QUERIES - 1))


@_hazard({WEBGPU}, "onnx.Softmax", *_SKIP_NORMS, silent=True)
def _oversized_tensor(site: Site, target: Target) -> bool:
    """A tensor over 128 MiB gives wrong values on adapters that cannot bind it whole."""
    given = site.fact(0)
    fewest = math.prod(max(site.sizes.bounds(dim)[0], 1) for dim in site.shape())
    return bool(given and given.dtype and fewest * given.dtype.itemsize > BINDING_BYTES)


@_hazard({WEBGPU}, _MHA, silent=False)
def _qk_output_under_capture(site: Site, target: Target) -> object:
    """The `qk` output, which avoids the flash kernel, fails under graph capture; name an adapter
    on which the flash kernel is right."""
    return target.graph_capture and result(site.node, 3)


@_hazard({WEBGPU}, _MHA, silent=False)
def _odd_heads_under_capture(site: Site, target: Target) -> object:
    """Under graph capture, all heads must have one size, which is a multiple of 4."""
    return target.graph_capture and (_has_odd_heads(site) or _result_width(site) != site.shape()[2])


@_hazard({WEBGPU}, *(f"onnx.{op}" for op in (*RESHAPES, "Identity")), silent=True)
def _output_view_under_capture(site: Site, target: Target) -> bool:
    """An output that is only a view of another tensor keeps its first values under capture."""
    return target.graph_capture and site.node.outputs[0].is_graph_output()


@_hazard({WEBGPU}, *(f"onnx.{op}" for op in REDUCTIONS), silent=True)
def _idle_reduction_under_capture(site: Site, target: Target) -> object:
    """A reduction over no axes keeps its first values under graph capture."""
    idle = site.attribute("noop_with_empty_axes") and (not site.fact(1) or site.shape(1) == (0,))
    return target.graph_capture and (idle or site.shape() == ())


@_hazard({WEBGPU}, "onnx.If", "onnx.Loop", "onnx.Scan", silent=False)
def _control_flow_under_capture(site: Site, target: Target) -> bool:
    """A model with control flow does not load under graph capture."""
    return target.graph_capture


@_hazard({WEBGPU, JS}, _MHA, silent=False)
def _key_padding_mask(site: Site, target: Target) -> object:
    """The kernel rejects `key_padding_mask`."""
    return site.fact(4)


@_hazard({WEBGPU, JS, CPU}, _MHA, silent=False)
def _packed_qkv(site: Site, target: Target) -> bool:
    """The kernel rejects packed QKV and packed KV."""
    return site.fact(2) is None


@_hazard({WEBGPU, CPU}, _MHA, silent=False)
def _unequal_split_heads(site: Site, target: Target) -> bool:
    """Keys and values that come with their heads split must have one head size."""
    return len(site.shape(1)) == 4 and site.shape(1)[3] != site.shape(2)[3]


@_hazard({WEBGPU, JS, CPU}, _MHA, silent=True)
def _past_without_present(site: Site, target: Target) -> object:
    """A past is ignored unless the present outputs are declared."""
    return site.fact(6) and not (result(site.node, 1) and result(site.node, 2))


@_hazard({WEBGPU}, _MHA, silent=True)
def _present_of_odd_heads(site: Site, target: Target) -> object:
    """With no past and a head size that is no multiple of 4, the present is wrong."""
    return _has_odd_heads(site) and result(site.node, 1)


@_hazard({WEBGPU, JS, CPU}, _MHA, _PACKED, silent=False)
def _bias_without_rows(site: Site, target: Target) -> bool:
    """`attention_bias` must have a row for each query."""
    return site.shape(5)[2] == 1 != site.shape()[1]


@_hazard({JS}, _MHA, silent=False)
def _broadcast_bias(site: Site, target: Target) -> bool:
    """`attention_bias` must span every batch and every head."""
    return site.shape(5)[:2] != (site.shape()[0], site.attribute("num_heads"))


@_hazard({JS}, _MHA, silent=False)
def _bias_of_one_token(site: Site, target: Target) -> object:
    """The projection bias cannot be added to a single token."""
    lengths = [site.shape(index)[-2] for index in (0, 1)]
    return site.fact(3) and not all(site.sizes.at_most(2, length) for length in lengths)


@_hazard({JS}, _MHA, silent=True)
def _unidirectional(site: Site, target: Target) -> object:
    """onnxruntime-web's JSEP backend ignores `unidirectional`."""
    return site.attribute("unidirectional")


@_hazard({WEBGPU}, _PACKED, silent=False)
def _attention_without_bias(site: Site, target: Target) -> bool:
    """The kernel crashes without a projection bias."""
    return site.fact(2) is None


@_hazard({WEBGPU}, _GQA, silent=True)
def _softcap(site: Site, target: Target) -> object:
    """The kernel ignores `softcap`."""
    return site.attribute("softcap")


@_hazard({WEBGPU}, _GQA, silent=True)
def _position_ids(site: Site, target: Target) -> object:
    """The kernel ignores `position_ids`, and counts from the length of the past."""
    return site.fact(9)


@_hazard({WEBGPU}, *_SKIP_NORMS, silent=True)
def _skip_without_rows(site: Site, target: Target) -> bool:
    """A skip that is broadcast along the sequence gives wrong values."""
    return site.shape(1)[-2] == 1 != site.shape(0)[-2]


@_hazard({JS}, *_SKIP_NORMS, silent=True)
def _skip_without_batch(site: Site, target: Target) -> bool:
    """onnxruntime-web's JSEP backend is wrong for a skip that is shared by the batch."""
    source, skip = site.shape(0), site.shape(1)
    return len(source) == 3 and source[0] != 1 and (len(skip) == 2 or skip[0] == 1)


@_hazard({JS}, _SKIP_NORMS[1], silent=True)
def _skip_rms_bias(site: Site, target: Target) -> object:
    """onnxruntime-web's JSEP backend ignores the bias."""
    return site.fact(3)


@_hazard({JS}, _SKIP_NORMS[0], silent=False)
def _skip_bias_without_beta(site: Site, target: Target) -> object:
    """The kernel takes a bias only after a beta."""
    return site.fact(4) and not site.fact(3)


@_hazard({JS}, _MHA, _PACKED, silent=True)
def _fractional_scale(site: Site, target: Target) -> bool:
    """onnxruntime-web's JSEP backend cuts `scale` down to a whole number, and takes 0 to mean
    the usual one."""
    width = site.shape()[2] if site.node.op_type == _MHA else site.shape(1)[1]
    heads = site.attribute("num_heads") * (1 if site.node.op_type == _MHA else 3)
    return isinstance(width, int) and not is_whole_or_usual(
        site.attribute("scale", 0), width // heads
    )


def is_whole_or_usual(scale: float, head_size: int) -> bool:
    return scale == int(scale) or math.isclose(scale * math.sqrt(head_size), 1, rel_tol=1e-6)


@_hazard({JS}, "onnx.Slice", silent=True)
def _slice_axes_out_of_order(site: Site, target: Target) -> bool:
    """onnxruntime-web's JSEP backend takes a list of all axes to be in order."""
    axes = site.axes(len(site.shape())) or []
    return len(axes) == len(site.shape()) and axes != sorted(axes)


@_hazard({JS}, "onnx.Split", silent=True)
def _split_without_sizes(site: Site, target: Target) -> bool:
    """onnxruntime-web's JSEP backend splits wrongly along an axis that is not fixed, unless the
    sizes are given."""
    length = site.shape()[site.axis(0, len(site.shape()))]
    return not (site.fact(1) or site.attribute("split") or isinstance(length, int))


@_hazard({WEBGPU}, *_SKIP_NORMS, silent=False)
def _skip_statistics(site: Site, target: Target) -> object:
    """The kernel cannot give the mean and the inverse deviation."""
    return result(site.node, 1) or result(site.node, 2)


@_hazard({WEBGPU}, "onnx.RotaryEmbedding", silent=True)
def _rotary_shared_table(site: Site, target: Target) -> bool:
    """Without position ids, tables that are shared by the batch give wrong values."""
    return site.fact(3) is None and site.shape(1)[0] == 1 != site.shape(0)[0]


@_hazard({WEBGPU}, "FusedConv", silent=True)
def _fused_conv_addend(site: Site, target: Target) -> object:
    """The kernel ignores the addend `Z`."""
    return site.fact(3)


@_hazard({WEBGPU}, "onnx.Conv", silent=False)
def _conv_rank(site: Site, target: Target) -> bool:
    """The provider claims grouped 3-D and all 4-D convolutions, and then fails on them."""
    return len(site.shape(1)) > (4 if site.attribute("group", 1) > 1 else 5)


@_hazard({WEBGPU}, "onnx.MaxPool", silent=False)
def _max_pool_indices(site: Site, target: Target) -> object:
    """The provider claims MaxPool with its `Indices` output, and then fails on it."""
    return result(site.node, 1)


@_hazard({WEBGPU}, "MatMulNBits", silent=False)
def _group_index(site: Site, target: Target) -> object:
    """The kernel rejects `g_idx`."""
    return site.fact(4)
