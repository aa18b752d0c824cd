"""Make a case simpler while it keeps its fault."""

from collections.abc import Callable, Iterator, Sequence

_MOST_TRIES = 60


def shrunk(rolled: Sequence[int], replay: Callable[[list[int]], list[int] | None]) -> list[int]:
    """Lower the choices of a case, one at a time.

    `replay` drafts a case from some choices. If that has the fault, it returns those it used.
    """
    best, tried = list(rolled), set[tuple[int, ...]]()
    while len(tried) < _MOST_TRIES:
        before, position = best, 0
        while position < len(best) and len(tried) < _MOST_TRIES:
            for script in _simpler(best, position):
                if tuple(script) not in tried:
                    tried.add(tuple(script))
                    if (used := replay(script)) is not None and used < best:
                        best = used
                        break
            position += 1
        if best is before:
            break
    return best


def _simpler(rolled: list[int], position: int) -> Iterator[list[int]]:
    choice = rolled[position]
    for lower in dict.fromkeys((0, choice // 2, choice - 1)) if choice else ():
        yield [*rolled[:position], lower, *rolled[position + 1 :]]
