"""This module chooses how many draft tokens the next decode step verifies, from what the engine has just measured.

Draft tokens make a decode step slower, and more so in a large batch. They repay that only if enough are accepted. The
cost depends on the model, the GPU and the host, so it is timed and not calculated. A *draft length* is the number of
draft tokens per request, as in vLLM.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

TRIAL_STEPS = 3
"""How many scheduler steps are timed at each draft length. Their median counts, since one may include a pause."""
STEPS_BETWEEN_TRIALS = 1024
"""After this many scheduler steps at one size of batch, its draft lengths are timed again."""
ACCEPTANCE_WINDOW = 512
"""About this many of the latest drafts decide an acceptance rate."""
DOUBTED_WEIGHT = 16
"""When a trial begins, an acceptance rate counts as so many drafts. It may be from weights that have since changed."""
LEAST_ACCEPTANCE = 0.1
"""A draft is not continued past a position that is accepted less often than this."""
SMALL_BATCH = 8
"""Batches well below this size cost about the same, since a decode step then mostly reads the weights."""


class DraftLengths:
    """Picks the draft length that yields the most tokens per second, from none up to `max_length`.

    Batches of a similar size share a trial, in which each length is timed for a few steps. The acceptance rates are
    updated at every step, so the choice can also change between two trials.
    """

    def __init__(self, max_length: int) -> None:
        self._lengths = range(max_length, -1, -1)
        self._trials: dict[int, _Trial] = {}
        self._acceptance = [_RecentRate() for _ in range(max_length)]
        """For each position in a draft, how often it is accepted together with all positions before it."""

    def choose(self, batch_size: int) -> int:
        """Return the draft length for the next scheduler step of so many requests."""
        seconds = self._trial(batch_size).seconds
        shortest = self._best_in_larger_batches(batch_size)
        lengths = [length for length in self._lengths if length >= shortest and self._is_worth_trying(length)]
        for length in lengths:
            if len(seconds[length]) < TRIAL_STEPS:
                return length
        return self._fastest(seconds)

    @property
    def are_hopeless(self) -> bool:
        """Whether even the first draft token is hardly ever accepted."""
        return self._acceptance[0].value < LEAST_ACCEPTANCE

    def record(self, *, length: int, accepted: NDArray[np.int64], seconds: float) -> None:
        """Record a scheduler step in which each request had `length` draft tokens in each decode step.

        `accepted` is `[requests, decode steps]`, and says how many of them were accepted.
        """
        for position in range(length):
            self._acceptance[position].add(hits=int((accepted > position).sum()), attempts=accepted.size)

        batch_size, decode_steps = accepted.shape
        trial = self._trial(batch_size)
        if len(trial.seconds[length]) < TRIAL_STEPS:
            trial.seconds[length].append(seconds / decode_steps)
        trial.age += 1

    def _fastest(self, seconds: dict[int, list[float]]) -> int:
        """Return the length with the most tokens per second, among those that a trial has timed in full."""
        timed = [length for length in self._lengths if len(seconds[length]) == TRIAL_STEPS]
        return max(timed, key=lambda length: self._tokens_per_step(length) / statistics.median(seconds[length]))

    def _best_in_larger_batches(self, batch_size: int) -> int:
        """Return the best length for the largest batch that has been timed without drafts, if that is a larger one.

        Draft tokens cost less in a smaller batch, so shorter drafts than those need no trial there.
        """
        larger = [
            size_class
            for size_class, trial in self._trials.items()
            if size_class > _size_class(batch_size) and len(trial.seconds[0]) == TRIAL_STEPS
        ]
        best = self._fastest(self._trials[max(larger)].seconds) if larger else 0
        return best if self._is_worth_trying(best) else 0

    def _is_worth_trying(self, length: int) -> bool:
        """Return whether the positions before a draft's last are accepted often enough for that one to matter."""
        earlier_positions = self._acceptance[: max(0, length - 1)]
        return all(rate.value >= LEAST_ACCEPTANCE for rate in earlier_positions)

    def _tokens_per_step(self, length: int) -> float:
        """Return the tokens that a request can expect from one step. The policy always adds one to the accepted."""
        return 1 + sum(rate.value for rate in self._acceptance[:length])

    def _trial(self, batch_size: int) -> "_Trial":
        """Return the current trial for this size of batch."""
        size_class = _size_class(batch_size)
        trial = self._trials.get(size_class)
        if trial is None or trial.age >= STEPS_BETWEEN_TRIALS:
            trial = _Trial(self._lengths)
            self._trials[size_class] = trial
            for rate in self._acceptance:
                rate.doubt()
        return trial


def _size_class(batch_size: int) -> int:
    """Return a number that similar sizes of batch share. Large sizes are similar if they are within about 40%."""
    return math.floor(2 * math.log2(batch_size + SMALL_BATCH))


class _Trial:
    """The seconds of a decode step at each draft length, for batches of a similar size."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.seconds: dict[int, list[float]] = {length: [] for length in lengths}
        self.age = 0
        """The scheduler steps that such batches have taken since the trial began."""


class _RecentRate:
    """A rate of success in which older attempts count less and less. It is 1 before the first attempt."""

    def __init__(self) -> None:
        self.value = 1.0
        self._weight = 0.0
        """How many attempts `value` counts as."""

    def add(self, hits: int, attempts: int) -> None:
        old_weight = self._weight * math.exp(-attempts / ACCEPTANCE_WINDOW)
        self._weight = old_weight + attempts
        self.value = (old_weight * self.value + hits) / self._weight

    def doubt(self) -> None:
        """Keep the value, but let a few new attempts outweigh it."""
        self._weight = min(self._weight, DOUBTED_WEIGHT)
