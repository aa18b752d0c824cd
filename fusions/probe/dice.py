"""Random choices that can be replayed, and so made simpler one by one."""

import random
from collections.abc import Iterable, Sequence


class Dice:
    """Each choice is a number, and a lower number stands for a simpler choice."""

    def __init__(self, seed: str = "", script: Sequence[int] | None = None) -> None:
        """With a script, choices follow it, and are the simplest once it runs out."""
        self._random = random.Random(seed)
        self._script = None if script is None else iter(script)
        self.rolled: list[int] = []

    def weighted(self, weights: Sequence[float]) -> int:
        if self._script is None:
            (choice,) = self._random.choices(range(len(weights)), weights)
        else:
            choice = min(next(self._script, 0), len(weights) - 1)
        self.rolled.append(choice)
        return choice

    def among[T](self, options: Iterable[T]) -> T:
        listed = list(options)
        return listed[self.weighted([1] * len(listed))]

    def pick[T](self, *options: T) -> T:
        return self.among(options)

    def between(self, low: int, high: int) -> int:
        return self.among(range(low, high + 1))

    def chance(self, probability: float = 0.5) -> bool:
        return bool(self.weighted([1 - probability, probability]))

    def maybe[T](self, thing: T, probability: float = 0.5) -> T | None:
        return thing if self.chance(probability) else None

    def shuffled[T](self, things: Iterable[T]) -> list[T]:
        rest = list(things)
        return [rest.pop(self.between(0, left - 1)) for left in range(len(rest), 0, -1)]
