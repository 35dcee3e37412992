"""Why a step teaches the model little, in plain words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_rl.records import Group, Trajectory

_NO_ADVANTAGE = {
    "alone": "Most hold one response, which has none to be compared with. Raise rollout.group_size.",
    "wrong": (
        "In most of them every response is wrong. Read some in rollouts/ and check that `rewards` reads the form that "
        "they answer in, or ask for that form in data.system_prompt; else use easier data.train or a larger "
        "rollout.group_size."
    ),
    "right": (
        "In most of them every response is right, so these tasks are learned. Use harder data.train, or raise "
        "rollout.temperature."
    ),
    "unknown": "Raise rollout.group_size or rollout.temperature.",
}


def diagnose(metrics: Mapping[str, float | None], groups: Sequence[Group]) -> dict[str, str]:
    """A message for each problem of one step, under a name that stays the same while the problem does."""
    problems = {}
    if (truncated := metrics.get("truncated_frac") or 0) > 0.5:
        problems["truncated"] = (
            f"{truncated:.0%} of the responses were truncated: they reached the length limit, probably before their "
            "answer. Raise rollout.max_new_tokens, or shorten them with data.enable_thinking=false."
        )
    if (flat := metrics.get("zero_advantage_frac") or 0) > 0.5:
        causes = [_cause(g.trajectories) for g in groups if len({t.reward for t in g.trajectories}) == 1]
        cause = max(causes, key=causes.count, default="unknown")
        problems[f"no_advantage_{cause}"] = (
            f"{flat:.0%} of the groups have no advantage: their responses got the same reward, so they teach nothing. "
            + _NO_ADVANTAGE[cause]
        )
    return problems


def _cause(trajectories: list[Trajectory]) -> str:
    if len(trajectories) == 1:
        return "alone"
    # A reward for correctness says more than the sum, in which a wrong answer earns something for its format.
    first = trajectories[0]
    score = next((first.reward_parts[k] for k in ("acc", "math", "exact") if k in first.reward_parts), first.reward)
    return "right" if score > 0.5 else "wrong"
