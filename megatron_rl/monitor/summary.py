"""Compute the metrics that describe sampled groups: rewards, lengths, turns and tool calls.

Means are over episodes, however many sequences each episode has. Where an environment names its agents, each also has
metrics of its own, such as `agent/solver/reward_mean`.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, pstdev

from megatron_rl.records import EpisodeResult, Group

type Metrics = dict[str, float]

_REWARD_STATISTIC = re.compile(r"(^|/)reward_(mean|std|min|max)$")
"""Matches the name of a statistic of the rewards, such as `reward_mean` or `gsm8k/reward_std`."""


def describe_groups(groups: Sequence[Group], *, count_unscored: bool = False) -> Metrics:
    """Return all the metrics of these groups. Those of turns, crashes and tools appear only where they apply.

    `count_unscored` is explained in `describe_rewards`.
    """
    episodes = _episodes(groups)
    sequences = [sequence for episode in episodes for sequence in episode.steps]
    metrics = describe_rewards(groups, count_unscored=count_unscored)
    metrics |= overall_and_by_set(lambda some: _length_metrics(_episodes(some)), groups)
    metrics |= overall_and_by_set(_agents_lengths, groups)
    trained_sequences = [sequence for sequence in sequences if sequence.trained]
    metrics["tokens"] = sum(sequence.tokens for sequence in trained_sequences)

    num_turns = sum(sequence.turns for sequence in sequences)
    is_multi_turn = num_turns > len(episodes)
    if is_multi_turn:
        metrics["turns_mean"] = num_turns / len(episodes)
    if is_multi_turn or len(trained_sequences) > len(episodes):
        metrics["sequences_mean"] = len(trained_sequences) / len(episodes)

    crashed = [episode for episode in episodes if episode.crashed]
    if crashed:
        metrics["crashed_frac"] = len(crashed) / len(episodes)

    num_calls = sum(sequence.tool_calls for sequence in sequences)
    if num_calls:
        metrics["tool_calls_mean"] = num_calls / len(episodes)
        metrics["tool_error_frac"] = sum(sequence.tool_errors for sequence in sequences) / num_calls
    return metrics


def describe_rewards(groups: Sequence[Group], *, count_unscored: bool = False) -> Metrics:
    """Return the statistics of the rewards, and the mean of each of their parts.

    In training, unscored episodes are in no loss, and so are left out. An evaluation sets `count_unscored`, which gives
    them the lowest reward, so that losing episodes cannot raise its figures.
    """
    reward_metrics = functools.partial(_rewards_overall_and_by_agent, count_unscored=count_unscored)
    return overall_and_by_set(reward_metrics, groups) | _reward_part_means(groups, count_unscored=count_unscored)


def has_rewards(groups: Sequence[Group]) -> bool:
    """Return whether anything scored these groups. A distillation run may have no rewards."""
    episodes = [episode for group in groups for episode in group.attempts]
    finished = [episode for episode in episodes if not episode.crashed]
    if episodes and not finished:
        # All crashed, so no reward was called. They count as wrong, and not as free of rewards.
        return True
    return any(episode.reward or episode.reward_parts or not episode.scored for episode in finished)


def without_rewards[T](metrics: Mapping[str, T]) -> dict[str, T]:
    """Return the metrics without the statistics of the rewards, for a run that has none."""
    return {name: value for name, value in metrics.items() if not _REWARD_STATISTIC.search(name)}


def overall_and_by_set(describe: Callable[[Sequence[Group]], Metrics], groups: Sequence[Group]) -> Metrics:
    """Return `describe` of all the groups, and of each set of `data.mix` under its name, as in `gsm8k/reward_mean`."""
    metrics = describe(groups)
    for set_name, set_groups in _split_by_data_set(groups).items():
        if set_name:
            metrics |= {f"{set_name}/{key}": value for key, value in describe(set_groups).items()}
    return metrics


def _episodes(groups: Sequence[Group]) -> list[EpisodeResult]:
    return [episode for group in groups for episode in group.attempts]


def _split_by_data_set(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Return the groups by their set's name, which is empty in a run without `data.mix`."""
    by_name = defaultdict(list)
    for group in groups:
        by_name[group.data_set].append(group)
    return by_name


def _named_agents(groups: Sequence[Group]) -> dict[str, list[EpisodeResult]]:
    """Return each agent's part of each episode in which it replied, trained or not. Without names, return nothing."""
    episodes = _episodes(groups)
    if not any(episode.has_named_agents for episode in episodes):
        return {}
    parts = defaultdict(list)
    for episode in episodes:
        for agent in dict.fromkeys(step.agent for step in episode.steps if step.turns):
            parts[agent].append(EpisodeResult([step for step in episode.steps if step.agent == agent]))
    return parts


def _rewards_overall_and_by_agent(groups: Sequence[Group], *, count_unscored: bool) -> Metrics:
    metrics = _reward_metrics(_episodes(groups), count_unscored=count_unscored)
    for agent, parts in _named_agents(groups).items():
        of_agent = _reward_metrics([part for part in parts if part.by_agent], count_unscored=count_unscored)
        metrics |= {f"agent/{agent}/{key}": of_agent[key] for key in ("reward_mean", "reward_std") if key in of_agent}
    return metrics


def _agents_lengths(groups: Sequence[Group]) -> Metrics:
    """Return each named agent's number of replies, and the length of those that are trained."""
    metrics = {}
    for agent, parts in _named_agents(groups).items():
        metrics[f"agent/{agent}/turns_mean"] = fmean(sum(step.turns for step in part.steps) for part in parts)
        trained_parts = [part for part in parts if part.by_agent]
        if trained_parts:
            lengths = _length_metrics(trained_parts)
            metrics |= {f"agent/{agent}/{key}": lengths[key] for key in ("response_tokens_mean", "truncated_frac")}
    return metrics


def _reward_metrics(episodes: Sequence[EpisodeResult], *, count_unscored: bool) -> Metrics:
    rewards = [float(episode.reward) for episode in episodes if episode.scored]
    num_unscored = len(episodes) - len(rewards)
    metrics = {}
    if rewards:
        if count_unscored:
            rewards = _pad_with_lowest(rewards, num_unscored)
        metrics["reward_mean"] = fmean(rewards)
        metrics["reward_std"] = pstdev(rewards)
        metrics["reward_min"] = min(rewards)
        metrics["reward_max"] = max(rewards)
    if num_unscored:
        metrics["unscored_frac"] = num_unscored / len(episodes)
    return metrics


def _reward_part_means(groups: Sequence[Group], *, count_unscored: bool) -> Metrics:
    """Return each reward part's mean. A failed episode that lacks one of its set's parts counts as the lowest."""
    values_by_part: dict[str, list[float]] = defaultdict(list)
    for set_groups in _split_by_data_set(groups).values():
        episodes = [episode for episode in _episodes(set_groups) if episode.scored or count_unscored]
        failed = [episode for episode in episodes if episode.crashed or not episode.scored]
        part_names = dict.fromkeys(name for episode in episodes for name in episode.reward_parts)
        for name in part_names:
            values = [episode.reward_parts[name] for episode in episodes if name in episode.reward_parts]
            lacking = [episode for episode in failed if name not in episode.reward_parts]
            values_by_part[name] += _pad_with_lowest(values, len(lacking))
    return {f"reward/{name}": fmean(values) for name, values in values_by_part.items()}


def _pad_with_lowest(values: list[float], count: int) -> list[float]:
    """Return the values, followed by `count` copies of the lowest one or of 0, whichever is lower."""
    return values + [min(0.0, *values)] * count


def _length_metrics(episodes: Sequence[EpisodeResult]) -> Metrics:
    lengths = [sum(sequence.sampled_tokens for sequence in episode.steps) for episode in episodes]
    return {
        "truncated_frac": fmean(episode.truncated for episode in episodes),
        "response_tokens_mean": fmean(lengths),
        "response_tokens_min": min(lengths),
        "response_tokens_max": max(lengths),
    }
