"""This module mixes several data sets in one run: it gives each its settings, and orders their turns."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from megatron_rl.config import DataConfig, EnvConfig, RewardConfig
from megatron_rl.data.order import draw


@dataclass(frozen=True)
class SetConfig:
    """The sections of one data set. Without `data.mix` they are the run's own, and the set has no name."""

    data: DataConfig
    env: EnvConfig
    rewards: list[RewardConfig]
    name: str = ""
    weight: float = 1.0

    def members(self) -> "list[SetConfig]":
        """Each set of `data.mix`, with the run's settings where it has none."""
        sets = []
        for name, entry in self.data.mix.items():
            given = {key: value for key, value in entry if value is not None}
            replaced = {key: given.pop(key) for key in ("env", "rewards", "weight") if key in given}
            sets.append(replace(self, name=name, data=self.data.model_copy(update=given | {"mix": {}}), **replaced))
        return sets or [self]


def draw_mixed(
    sizes: Sequence[int], weights: Sequence[float], position: int, seed: int, shuffle: bool
) -> Iterator[tuple[int, int]]:
    """Yield a set's index and a row of it, without end, from the `position`th of the stream on.

    A set's nth row is due at the time `(n + 1/2) / weight`, so every stretch of the stream has the weights' shares.
    """
    counts = [0] * len(sizes)
    queue = sorted((0.5 / weight, index) for index, weight in enumerate(weights))

    def take() -> int:
        index = queue[0][1]
        counts[index] += 1
        heapq.heapreplace(queue, ((counts[index] + 0.5) / weights[index], index))
        return index

    for _ in range(position):
        take()
    rows = [draw(size, counts[index], seed + index, shuffle) for index, size in enumerate(sizes)]
    while True:
        index = take()
        yield index, next(rows[index])
