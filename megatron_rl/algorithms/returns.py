"""Per-token rewards and returns. The arrays are `[sampled tokens]` of one episode, so they skip tool results."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from megatron_rl.records import EpisodeResult, TrainedTurn, Trajectory

type Values = NDArray[np.float64]


def sampling_order(episode: EpisodeResult) -> NDArray[np.int64]:
    """Return the indices that sort an episode's tokens from its first reply to its last.

    The tokens are counted through the episode's trajectories, end to end. That is another order if it has branches.
    """
    if not all(trajectory.trained_turns for trajectory in episode.steps):
        return np.arange(sum(trajectory.sampled_tokens for trajectory in episode.steps))
    turns = [turn for trajectory in episode.steps for turn in trajectory.trained_turns]
    turn_of_token = np.repeat([turn.number for turn in turns], [turn.tokens for turn in turns])
    return np.argsort(turn_of_token, kind="stable")


def token_rewards(episode: EpisodeResult, penalty: float = 0.0) -> Values:
    """Return each token's reward, through the episode's trajectories end to end.

    A turn's reward is on its last token. The rest of a trajectory's reward, such as the episode's final score, is on
    the trajectory's last token. `penalty` is added to the episode's last.
    """
    rewards = np.zeros(sum(trajectory.sampled_tokens for trajectory in episode.steps))
    if not len(rewards):
        return rewards
    end = 0
    for trajectory in episode.steps:
        turns = _turns_of(trajectory)
        for turn in turns:
            end += turn.tokens
            rewards[max(0, end - 1)] += turn.reward
        rewards[max(0, end - 1)] += trajectory.reward - sum(turn.reward for turn in turns)
    rewards[-1] += penalty
    return rewards


def generalized_advantages(
    rewards: Values, values: Values, order: NDArray[np.int64], *, discount: float, gae_lambda: float
) -> Values:
    """Return the generalized advantage estimate (GAE) of each token, which follow each other in `order`.

    A token's value is that of the text before it. After the last token the value is 0, even if a limit cut it off.
    """
    next_values = np.append(values[order], 0.0)[1:]
    deltas = rewards[order] + discount * next_values - values[order]
    advantages = np.empty(len(order))
    advantages[order] = _discounted_sums(deltas, discount * gae_lambda)
    return advantages


def lambda_for(tokens: int, gae_lambda: float | Literal["adaptive"], alpha: float) -> float:
    """Return GAE's lambda for an episode with this many sampled tokens. `adaptive` is VAPO's rule."""
    if gae_lambda != "adaptive":
        return gae_lambda
    return max(0.0, 1 - 1 / (alpha * max(1, tokens)))


def explained_variance(values: Values, returns: Values) -> float | None:
    """Return the share of the returns' variance that the values predict, or None if the returns do not vary."""
    if not len(returns) or np.ptp(returns) < 1e-9:
        return None
    return float(1 - np.var(returns - values) / np.var(returns))


def _turns_of(trajectory: Trajectory) -> tuple[TrainedTurn, ...]:
    """Return a trajectory's turns. One that does not list them counts as a single turn."""
    return trajectory.trained_turns or (TrainedTurn(number=0, tokens=trajectory.sampled_tokens, reward=0.0),)


def _discounted_sums(terms: Values, factor: float) -> Values:
    """Return `sums[t] = terms[t] + factor * sums[t + 1]`."""
    sums = terms.copy()
    # Each round doubles the number of terms that every sum covers, which avoids a Python loop over the tokens.
    covered = 1
    while covered < len(sums):
        sums[:-covered] += factor**covered * sums[covered:]
        covered *= 2
    return sums
