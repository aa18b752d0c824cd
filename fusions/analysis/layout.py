"""Where the elements of a tensor end up after any chain of reshapes and transposes."""

import dataclasses
from collections.abc import Sequence

from fusions.analysis import dims
from fusions.analysis.dims import Dim, Shape

Groups = list[list[int]]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The source, seen as having the axes `factors`, transposed by `order`.

    A reshape moves no element, so all that it can do here is to split factors. None is 1.
    """

    factors: Shape
    order: tuple[int, ...]

    @classmethod
    def of(cls, shape: Shape) -> "Layout":
        factors = tuple(dim for dim in shape if dim != 1)
        return cls(factors, tuple(range(len(factors))))

    @property
    def moves_nothing(self) -> bool:
        return self.order == tuple(sorted(self.order))

    def transposed(self, shape: Shape, perm: Sequence[int]) -> "Layout | None":
        """See the current result as having `shape`, and transpose that."""
        split = self.merged().split_like(shape)
        if split is None:
            return None
        layout, groups = split
        return Layout(layout.factors, tuple(f for axis in perm for f in groups[axis])).merged()

    def merged(self) -> "Layout":
        """Join factors that are neighbours both before and after."""
        runs: Groups = []
        for factor in self.order:
            if runs and runs[-1][-1] + 1 == factor:
                runs[-1].append(factor)
            else:
                runs.append([factor])
        before = sorted(runs)
        factors = tuple(dims.product(self.factors[f] for f in run) for run in before)
        return Layout(factors, tuple(map(before.index, runs)))

    def inverse(self) -> "Layout":
        after = tuple(self.factors[factor] for factor in self.order)
        return Layout(after, tuple(map(self.order.index, range(len(after)))))

    def split_like(self, shape: Shape) -> "tuple[Layout, Groups] | None":
        """Split factors until each axis of a result of this shape is made of whole ones."""
        factors, pending = list(self.factors), list(self.order)
        groups: Groups = []
        for dim in shape:
            groups.append([])
            need: Dim | None = dim
            while need != 1:
                if need is None or not pending:
                    return None
                factor = pending[0]
                if dims.divide(need, factors[factor]) is None:
                    rest = dims.divide(factors[factor], need)
                    if rest is None:
                        return None
                    factors[factor : factor + 1] = need, rest
                    groups = [[f + (f > factor) for f in group] for group in groups]
                    pending = [factor, factor + 1, *(f + (f > factor) for f in pending[1:])]
                groups[-1].append(pending.pop(0))
                need = dims.divide(need, factors[factor])
        order = tuple(factor for group in groups for factor in group)
        return None if pending else (Layout(tuple(factors), order), groups)

    def as_transpose_to(self, shape: Shape) -> list[int] | None:
        """Return the perm of a Transpose that has this effect and gives `shape`, if one does."""
        split = self.split_like(shape)
        if split is None or any(g != list(range(g[0], g[0] + len(g))) for g in split[1] if g):
            return None
        starts: list[tuple[int, int]] = []
        for axis, group in enumerate(split[1]):
            starts.append((group[0] if group else starts[-1][0] if starts else -1, axis))
        before = sorted(starts)
        return [before.index(start) for start in starts]


def inverted(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)
