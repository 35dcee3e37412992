"""The built-in advantage estimators are written as a user's would be. Each gets the episodes of one group."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from megatron_rl.algorithms.returns import Values, generalized_advantages, lambda_for
from megatron_rl.records import CRASH_NOTE, Trajectory


def dr_grpo(rewards: Sequence[float]) -> Values:
    """Return each reward minus the group's mean."""
    # The mean of equal rewards can be off by a rounding error, which a later division would magnify.
    if len(set(rewards)) <= 1:
        return np.zeros(len(rewards))
    return np.array(rewards) - np.mean(rewards)


def grpo(rewards: Sequence[float]) -> Values:
    """Return each reward minus the group's mean, divided by the group's standard deviation."""
    deviation = np.std(rewards, ddof=1) if len(rewards) > 1 else 0.0
    return dr_grpo(rewards) / (deviation + 1e-6)


def rloo(rewards: Sequence[float]) -> Values:
    """Return each reward minus the mean of the others."""
    return dr_grpo(rewards) * len(rewards) / max(1, len(rewards) - 1)


def maxrl(rewards: Sequence[float]) -> Values:
    """Return each reward minus the group's mean, divided by that mean."""
    if min(rewards) < 0:
        raise ValueError(f"it needs rewards that are not negative, and got {min(rewards):g}")
    return dr_grpo(rewards) / (np.mean(rewards) or 1)


def gdpo(
    rewards: Sequence[float],
    trajectories: Sequence[Trajectory],
    reward_weights: Mapping[str, float],
    parts: Mapping[str, float] | None = None,
) -> Values:
    """Normalise each reward on its own, and add them up by their weights.

    What the rewards leave of the total, such as an environment's reward, is one more. With `parts`, only those reward
    parts count. A trajectory that lacks a reward is left out of that reward's statistics.
    """
    crashed = np.array([CRASH_NOTE in trajectory.notes for trajectory in trajectories])
    known = dict.fromkeys(name for trajectory in trajectories for name in trajectory.reward_parts)
    total = np.zeros(len(rewards))
    rest = np.array(rewards, dtype=np.float64)
    for name, weight in (parts or reward_weights).items():
        if known and name not in known and name not in reward_weights:
            raise ValueError(f"the rewards have no part `{name}`, only: {', '.join(known)}")
        values = np.array([trajectory.reward_parts.get(name, np.nan) for trajectory in trajectories])
        total += abs(weight) * _normalised(np.sign(weight) * values, crashed)
        rest -= weight * np.nan_to_num(values)
    return total if parts else total + _normalised(rest.round(9), crashed)


def _normalised(values: Values, crashed: NDArray[np.bool_]) -> Values:
    """Apply `grpo` to the values that are not NaN, and give the others 0. A crash gets the lowest value, at most 0."""
    lowest = np.nanmin([0.0, *values[~crashed]])
    values = np.where(crashed, lowest, values)
    present = ~np.isnan(values)
    advantages = np.zeros(len(values))
    if present.any():
        advantages[present] = grpo(values[present].tolist())
    return advantages


def gae(
    values: Sequence[Values],
    token_rewards: Sequence[Values],
    sampling_order: Sequence[NDArray[np.int64]],
    discount: float,
    gae_lambda: float | Literal["adaptive"],
    gae_alpha: float,
) -> list[Values]:
    """Return each token's generalized advantage estimate. Its baseline is the critic, and not the other episodes."""
    advantages = []
    for its_values, rewards, order in zip(values, token_rewards, sampling_order, strict=True):
        its_lambda = lambda_for(len(order), gae_lambda, gae_alpha)
        advantages.append(generalized_advantages(rewards, its_values, order, discount=discount, gae_lambda=its_lambda))
    return advantages


def none(rewards: Sequence[float]) -> Values:
    """Return no advantages, for a run that learns only from a teacher."""
    return np.zeros(len(rewards))


ESTIMATORS: dict[str, Callable[..., Values | list[Values]]] = {
    **{function.__name__: function for function in (grpo, dr_grpo, rloo, maxrl, gdpo, gae, none)},
    "reinforce_pp_baseline": dr_grpo,
}
"""By `algorithm.advantage`. Those in `config.algorithm.WHITENED` are then whitened over the step's tokens."""
