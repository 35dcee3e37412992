"""Groups of rewards -> samples with advantages."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_rl.config import AlgorithmConfig
from megatron_rl.records import Group, Sample


def with_advantages(groups: Sequence[Group], config: AlgorithmConfig, max_new_tokens: int) -> list[Sample]:
    """A masked trajectory counts in its group's baseline and then gives no sample."""
    return [
        Sample(trajectory, float(advantage), index)
        for index, group in enumerate(groups)
        for trajectory, advantage in zip(group.trajectories, advantages(group, config, max_new_tokens), strict=True)
        if trajectory.sampled_tokens and not (config.mask_truncated and trajectory.truncated)
    ]


def advantages(group: Group, config: AlgorithmConfig, max_new_tokens: int) -> NDArray[np.float64]:
    rewards = np.array([trajectory.reward for trajectory in group.trajectories], dtype=np.float64)
    if buffer := config.overlong_buffer:
        lengths = np.array([trajectory.sampled_tokens for trajectory in group.trajectories])
        rewards += np.minimum(0, -config.overlong_factor * (lengths - (max_new_tokens - buffer)) / buffer)
    if (rewards == rewards[0]).all():
        # Exactly zero: the mean of equal numbers can be off by a rounding error, which the division would magnify.
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    if config.advantage == "grpo":
        return centred / (rewards.std(ddof=1) + 1e-6)
    if config.advantage == "rloo":
        return centred * len(rewards) / (len(rewards) - 1)
    return centred
