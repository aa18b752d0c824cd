"""The axes along which a reduction or a Softmax works."""

from fusions.analysis.fact import Site


def reduced_axes(site: Site) -> list[int]:
    rank = len(site.shape())
    if site.node.op_type.startswith("Global"):
        return list(range(2, rank))
    return site.axes(rank) or ([] if site.flag("noop_with_empty_axes") else list(range(rank)))


def softmax_axis(site: Site) -> int:
    return site.axis(-1 if site.signature.since >= 13 else 1, len(site.shape()))
