"""This module mixes several data sets in one run: it gives each its settings, and orders their turns."""

import heapq
from collections.abc import Iterator, Sequence

from megatron_rl.config import Config
from megatron_rl.data.order import draw


def set_configs(config: Config) -> list[tuple[str, float, Config]]:
    """Each set's name and weight, and the config of a run that had only that set."""
    sets = []
    for name, entry in config.data.mix.items():
        settings = {key: value for key, value in entry if value is not None and key != "weight"}
        sections = {key: settings.pop(key) for key in ("env", "rewards") if key in settings}
        data = config.data.model_copy(update=settings | {"mix": {}})
        sets.append((name, entry.weight, config.model_copy(update=sections | {"data": data})))
    return sets or [("", 1.0, config)]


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
