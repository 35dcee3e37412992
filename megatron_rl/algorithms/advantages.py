"""This module applies an advantage estimator to a step's groups, and so turns their trajectories into samples."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_rl.algorithms.estimators import ESTIMATORS
from megatron_rl.algorithms.functions import Function, Spec
from megatron_rl.algorithms.returns import Values, generalized_advantages, sampling_order, token_rewards
from megatron_rl.algorithms.samples import Advantage, Sample
from megatron_rl.config import AlgorithmConfig
from megatron_rl.config.algorithm import WHITENED
from megatron_rl.records import EpisodeResult, Group, Task, Trajectory, split_by_agent
from model_bridges.errors import UserError

INPUTS = (
    "rewards",
    "trajectories",
    "task",
    "batch_rewards",
    "reward_weights",
    "step",
    "values",
    "token_rewards",
    "sampling_order",
)
"""The parameters that an estimator may have."""

type Providers = Mapping[str, Callable[[], Any]]
"""For each input, a function that makes its value."""
type MapOnOwners = Callable[[Sequence[Group], Callable[[int], list[Advantage]]], list[list[Advantage]]]
"""Calls a function with each group's index, on the rank that has that group in full."""
type GroupValues = Sequence[Sequence[Values]]
"""A critic's values, `[sampled tokens]`, for each trajectory of each group."""


class Advantages:
    """Applies an estimator to groups. An episode may have several trajectories, which share its advantage.

    Agents are treated apart. The estimator is called once for each, with that agent's part of the group's episodes.

    Args:
        max_new_tokens: The response limit, for the overlong penalty.
        reward_weights: Each data set's reward weights, by the rewards' names in `Trajectory.reward_parts`.
        function: An estimator that replaces `algorithm.advantage`.
        map_on_owners: Needed on several ranks, for a user's estimator that reads whole trajectories.
        target_lambda: GAE's lambda for the returns that a critic learns.
    """

    def __init__(
        self,
        config: AlgorithmConfig,
        max_new_tokens: int,
        reward_weights: Mapping[str, Mapping[str, float]] | None = None,
        function: Spec | None = None,
        map_on_owners: MapOnOwners | None = None,
        *,
        target_lambda: float = 1.0,
    ) -> None:
        self._config = config
        self._max_new_tokens = max_new_tokens
        self._reward_weights = reward_weights or {}
        self._spec = function or config.advantage
        self._map_on_owners = map_on_owners
        self._target_lambda = target_lambda
        settings = config.model_dump(include={"discount", "gae_lambda", "gae_alpha"})
        self.function = Function(self._spec, "advantage", ESTIMATORS, INPUTS, config.options, settings)
        if "values" in self.function.inputs and config.step_advantage == "per_step":
            raise UserError(
                f"{self.function.title} has a critic, which gives each token its own baseline. Remove "
                "algorithm.step_advantage=per_step."
            )
        # The built-in estimators read only a trajectory's metadata, which every rank has.
        self._reads_trajectories = "trajectories" in self.function.inputs and not self.function.is_built_in

    def samples(
        self, groups: Sequence[Group], step: int = 1, values: GroupValues | None = None
    ) -> tuple[list[Sample], list[bool]]:
        """Return the samples to train on, and for each group whether all of its advantages are 0.

        A trajectory that `mask_truncated` masks counts in the baseline, and gives no sample. With a critic's `values`,
        the samples also have the returns that it should learn.
        """
        estimates = self.estimate(groups, step, values)
        values_of = _by_trajectory_id(groups, values)
        returns_of = self._value_targets(groups, values_of) if values_of else {}
        samples = []
        for index, (group, advantages) in enumerate(zip(groups, estimates, strict=True)):
            for trajectory, advantage in zip(self._trajectories(group), advantages, strict=True):
                is_masked = self._config.mask_truncated and trajectory.truncated
                if trajectory.sampled_tokens and not is_masked:
                    its_values = values_of.get(id(trajectory))
                    returns = returns_of.get(id(trajectory))
                    sample = Sample(trajectory, advantage, index, group.data_set, values=its_values, returns=returns)
                    samples.append(sample)
        if self._spec in WHITENED:
            samples = _whitened(samples)
        return samples, [not any(map(np.any, advantages)) for advantages in estimates]

    def estimate(
        self, groups: Sequence[Group], step: int = 1, values: GroupValues | None = None
    ) -> list[list[Advantage]]:
        """Return for each group the advantage of each trained trajectory of its scored episodes."""
        if values is None and "values" in self.function.inputs:
            raise UserError(
                f"{self.function.title} needs a critic's values. Set algorithm.advantage=gae, and call "
                "`run.advantages(groups, values=await run.values(groups))`."
            )
        values_of = _by_trajectory_id(groups, values)
        # Indexed by group, agent and episode. The returns then have one number per turn.
        episodes = [split_by_agent(self._episodes(group)) for group in groups]
        returns = [{agent: list(map(self._returns, parts)) for agent, parts in each.items()} for each in episodes]

        def batch_rewards(agent: str) -> list[list[float]]:
            return [[by_turn[0] for by_turn in of_group[agent]] for of_group in returns if agent in of_group]

        def estimate_group(index: int) -> list[Advantage]:
            advantage_of: dict[int, Advantage] = {}
            for agent, parts in episodes[index].items():
                providers: Providers = {
                    "batch_rewards": functools.partial(batch_rewards, agent),
                    "step": lambda: step,
                    "values": functools.partial(_values_of_each, parts, values_of),
                }
                advantages = self._estimate_agent(groups[index], parts, returns[index][agent], providers)
                trajectories = (trajectory for part in parts for trajectory in part.steps)
                advantage_of.update(zip(map(id, trajectories), advantages, strict=True))
            return [advantage_of[id(trajectory)] for trajectory in self._trajectories(groups[index])]

        if self._reads_trajectories and self._map_on_owners:
            return self._map_on_owners(groups, estimate_group)
        return [estimate_group(index) for index in range(len(groups))]

    def try_out(self, group_size: int) -> None:
        """Call a user's function on made-up rewards, if it needs no more, so that a mistake shows at the start."""
        needs_real_data = any(name in self.function.inputs for name in ("task", "trajectories", "reward_weights"))
        if self.function.is_built_in or needs_real_data:
            return
        mask = np.arange(self._max_new_tokens + 1) > 0
        made_up = [Trajectory(mask.astype(np.int32), mask, reward=1 - n / group_size) for n in range(group_size)]
        values = [np.linspace(0, 1, self._max_new_tokens)] * group_size
        self.estimate([Group("", made_up, origin="a made-up group")], values=[values])

    def _episodes(self, group: Group) -> list[EpisodeResult]:
        """Return the episodes that are trained. Without an estimator, an episode needs no score."""
        return group.attempts if self._spec == "none" else group.scored_attempts

    def _trajectories(self, group: Group) -> list[Trajectory]:
        """Return the trajectories that get an advantage."""
        return [step for episode in self._episodes(group) for step in episode.steps if step.trained]

    def _returns(self, episode: EpisodeResult) -> list[float]:
        """Return the discounted reward from each turn on. The overlong penalty goes to the last turn."""
        rewards = [float(trajectory.reward) for trajectory in episode.steps]
        rewards[-1] += self._overlong_penalty(episode)
        # With a critic, the discount is per token and does not apply here.
        discount = self._config.discount if self._config.step_advantage == "per_step" else 1.0
        for turn in reversed(range(len(rewards) - 1)):
            rewards[turn] += discount * rewards[turn + 1]
        return rewards

    def _overlong_penalty(self, episode: EpisodeResult) -> float:
        """Return what DAPO's length penalty adds to an episode's reward, which is 0 or less."""
        buffer = self._config.overlong_buffer
        if not buffer:
            return 0.0
        length = max(trajectory.sampled_tokens + trajectory.observed_tokens for trajectory in episode.steps)
        excess = length - (self._max_new_tokens - buffer)
        return min(0, -self._config.overlong_factor * excess / buffer)

    def _token_rewards(self, episode: EpisodeResult) -> Values:
        return token_rewards(episode, self._overlong_penalty(episode))

    def _value_targets(self, groups: Sequence[Group], values_of: Mapping[int, Values]) -> dict[int, Values]:
        """Return the returns that the critic should learn, by the `id` of each trajectory."""
        targets = {}
        episodes = [episode for group in groups for episode in self._episodes(group)]
        for episode in (part for whole in episodes for part in whole.by_agent.values()):
            values = _joined_values(episode, values_of)
            advantages = generalized_advantages(
                self._token_rewards(episode),
                values,
                sampling_order(episode),
                discount=self._config.discount,
                gae_lambda=self._target_lambda,
            )
            for trajectory, returns in zip(episode.steps, _split(values + advantages, episode), strict=True):
                targets[id(trajectory)] = returns
        return targets

    def _estimate_agent(
        self, group: Group, episodes: Sequence[EpisodeResult], returns: list[list[float]], providers: Providers
    ) -> list[Advantage]:
        """Compare one agent's whole episodes, or with `step_advantage: per_step` its turns of the same number."""
        if self._config.step_advantage == "broadcast":
            return self._compare(group, episodes, [by_turn[0] for by_turn in returns], providers)

        by_episode: list[list[Advantage]] = [[] for _ in episodes]
        for turn in range(max(map(len, returns))):
            having_turn = [index for index, by_turn in enumerate(returns) if turn < len(by_turn)]
            turns = [EpisodeResult([episodes[index].steps[turn]]) for index in having_turn]
            advantages = self._compare(group, turns, [returns[index][turn] for index in having_turn], providers)
            for index, advantage in zip(having_turn, advantages, strict=True):
                by_episode[index].append(advantage)
        return [advantage for advantages in by_episode for advantage in advantages]

    def _compare(
        self, group: Group, episodes: Sequence[EpisodeResult], rewards: list[float], providers: Providers
    ) -> list[Advantage]:
        """Call the estimator on `episodes`, and return an advantage for each of their trajectories."""
        where = f"on {group.origin}" if group.origin else f"on the group {group.name}"
        of_group: Providers = {
            "rewards": rewards.copy,
            "trajectories": lambda: [_joined(episode) for episode in episodes],
            "task": functools.partial(_task, group),
            "reward_weights": lambda: dict(self._reward_weights.get(group.data_set, {})),
            "token_rewards": lambda: [self._token_rewards(episode) for episode in episodes],
            "sampling_order": lambda: [sampling_order(episode) for episode in episodes],
        }
        result = _as_python(self.function({**providers, **of_group}))
        is_list = isinstance(result, list | tuple)
        if not is_list or len(result) != len(episodes):
            got = f"{len(result)} values" if is_list else f"{result!r:.60}"
            raise UserError(
                f"{self.function.title} returned {got} {where}. Return a list of {len(episodes)}, one per trajectory."
            )
        advantages = []
        for episode, value in zip(episodes, result, strict=True):
            advantages += self._by_trajectory(value, episode, where)
        return advantages

    def _by_trajectory(self, value: Any, episode: EpisodeResult, where: str) -> list[Advantage]:
        """Divide an episode's advantage among its trajectories.

        `value` is one number, one per sampled token, or one per position if the estimator reads the trajectories.
        """
        counts = [trajectory.sampled_tokens for trajectory in episode.steps]
        try:
            values = np.array(value if isinstance(value, np.ndarray) else _as_python(value), dtype=np.float64)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if not self.function.is_built_in and not np.isfinite(values).all():
            raise UserError(f"{self.function.title} returned {value!r:.60} {where}, which is not finite.")
        if values.ndim == 0:
            return [float(values)] * len(counts)

        mask = np.concatenate([trajectory.loss_mask for trajectory in episode.steps])
        if self._reads_trajectories and values.shape == mask.shape:
            values = values[mask]
        elif values.shape != (sum(counts),):
            raise UserError(
                f"{self.function.title} returned the shape {list(values.shape)} for a trajectory {where}. Return one "
                f"number for it, or one for each of its {sum(counts)} sampled tokens."
            )
        return list(_split(values, episode))


def _split(values: Values, episode: EpisodeResult) -> list[Values]:
    """Divide an array over an episode's sampled tokens among its trajectories."""
    counts = [trajectory.sampled_tokens for trajectory in episode.steps]
    return np.split(values, np.cumsum(counts[:-1], dtype=int))


def _by_trajectory_id(groups: Sequence[Group], values: GroupValues | None) -> dict[int, Values]:
    """Return a critic's values by the `id` of their trajectory. Without a critic, the result is empty."""
    if values is None:
        return {}
    expected = [[trajectory.sampled_tokens for trajectory in group.trajectories] for group in groups]
    if [list(map(len, of_group)) for of_group in values] != expected:
        raise UserError("`values` belong to other groups. Pass the same groups to `run.values` and `run.advantages`.")
    trajectories = (trajectory for group in groups for trajectory in group.trajectories)
    return dict(zip(map(id, trajectories), itertools.chain(*values), strict=True))


def _joined_values(episode: EpisodeResult, values_of: Mapping[int, Values]) -> Values:
    return np.concatenate([values_of[id(trajectory)] for trajectory in episode.steps])


def _values_of_each(episodes: Sequence[EpisodeResult], values_of: Mapping[int, Values]) -> list[Values]:
    return [_joined_values(episode, values_of) for episode in episodes]


def _as_python(value: Any) -> Any:
    """Return an array or a tensor as a list or a number, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _joined(episode: EpisodeResult) -> Trajectory:
    """Return an episode as one trajectory, with its sequences end to end."""
    steps = episode.steps
    if len(steps) == 1:
        return steps[0]
    logprobs = [step.logprobs for step in steps if step.logprobs is not None]
    return replace(
        steps[-1],
        token_ids=np.concatenate([step.token_ids for step in steps]),
        loss_mask=np.concatenate([step.loss_mask for step in steps]),
        logprobs=np.concatenate(logprobs) if len(logprobs) == len(steps) else None,
        reward=episode.reward,
        versions=None,
        routes=None,
        images=(),
        trained_turns=tuple(turn for step in steps for turn in step.trained_turns),
    )


def _task(group: Group) -> Task:
    """Return the group's task. For a replayed group, make one from the prompt's text and the answer."""
    if group.task:
        return group.task
    messages = [{"role": "user", "content": group.trajectories[0].prompt}]
    return Task(group.origin or group.name, messages, group.answer)


def _whitened(samples: list[Sample]) -> list[Sample]:
    """Return the samples with advantages that have mean 0 and variance 1 over all sampled tokens."""
    values = np.concatenate([np.zeros(0), *(sample.token_advantages for sample in samples)])
    if len(values) < 2:
        return samples
    mean = float(values.mean())
    deviation = float(values.var(ddof=1) + 1e-8) ** 0.5
    return [replace(sample, advantage=(sample.advantage - mean) / deviation) for sample in samples]
