"""A minimum cut in a small directed graph."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(self, tail: Hashable, head: Hashable, cost: float = math.inf) -> None:
        """Charge `cost` if `tail` ends up on the source's side and `head` does not."""
        self._room[tail][head] = self._room[tail].get(head, 0) + cost
        self._room[head].setdefault(tail, 0)

    def source_side(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """Return the smallest source side among the cheapest cuts."""
        while sink in (parents := self._reachable(source, sink)):
            path, node = [], sink
            while node != source:
                path.append((parents[node], node))
                node = parents[node]
            flow = min(self._room[tail][head] for tail, head in path)
            for tail, head in path:
                self._room[tail][head] -= flow
                self._room[head][tail] += flow
        return set(parents)

    def _reachable(self, source: Hashable, sink: Hashable) -> dict[Hashable, Hashable]:
        parents, pending = {source: source}, deque([source])
        while pending and sink not in parents:
            tail = pending.popleft()
            for head, room in self._room[tail].items():
                if room > 0 and head not in parents:
                    parents[head] = tail
                    pending.append(head)
        return parents
