"""This module decides the order in which rows are trained on."""

import itertools
from collections.abc import Iterator

import numpy as np


def draw(size: int, position: int, seed: int, shuffle: bool) -> Iterator[int]:
    """Row indices without end, from the `position`th of the stream on, in a new order each epoch.

    A checkpoint stores only `position`, so the stream must never change. NumPy promises that of a bit generator's
    raw output, and not of `Generator.permutation`.
    """
    first_epoch, offset = divmod(position, size)
    for epoch in itertools.count(first_epoch):
        order = np.random.PCG64([seed, epoch]).random_raw(size).argsort(kind="stable") if shuffle else np.arange(size)
        yield from map(int, order[offset:])
        offset = 0
