"""The metrics that describe sampled groups."""

from collections.abc import Sequence
from statistics import fmean

from megatron_rl.records import Group


def describe_groups(groups: Sequence[Group]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    parts = dict.fromkeys(name for trajectory in trajectories for name in trajectory.reward_parts)
    return {
        "reward_mean": fmean(trajectory.reward for trajectory in trajectories),
        **{
            f"reward/{name}": fmean(t.reward_parts[name] for t in trajectories if name in t.reward_parts)
            for name in parts
        },
        "truncated_frac": fmean(trajectory.truncated for trajectory in trajectories),
        "response_tokens_mean": fmean(trajectory.sampled_tokens for trajectory in trajectories),
        "tokens": sum(len(trajectory.token_ids) for trajectory in trajectories),
    }
