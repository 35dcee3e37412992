"""These metrics describe sampled groups. Means are over episodes, however many sequences each has."""

from collections.abc import Sequence
from statistics import fmean

from megatron_rl.records import Group


def describe_groups(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [attempt.steps for group in groups for attempt in group.attempts]
    steps = [step for episode in episodes for step in episode]
    metrics = describe_rewards(groups) | {
        "truncated_frac": fmean(any(step.truncated for step in episode) for episode in episodes),
        "response_tokens_mean": sum(step.sampled_tokens for step in steps) / len(episodes),
        "tokens": sum(len(step.token_ids) for step in steps),
    }
    if (turns := sum(step.turns for step in steps)) > len(episodes):
        metrics["turns_mean"] = turns / len(episodes)
    if calls := sum(step.tool_calls for step in steps):
        metrics["tool_calls_mean"] = calls / len(episodes)
        metrics["tool_error_frac"] = sum(step.tool_errors for step in steps) / calls
    return metrics


def describe_rewards(groups: Sequence[Group]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for group in groups:
        for attempt in group.attempts:
            named = {"reward_mean": attempt.reward} | {f"reward/{k}": v for k, v in attempt.reward_parts.items()}
            if group.data_set:
                named[f"{group.data_set}/reward_mean"] = attempt.reward
            for name, value in named.items():
                values.setdefault(name, []).append(value)
    return {name: fmean(rewards) for name, rewards in values.items()}
