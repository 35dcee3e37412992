"""Read in a step's groups why they teach the model little."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from megatron_rl.monitor.diagnosis.findings import Advice

if TYPE_CHECKING:  # Every command imports this module, so it must not load NumPy.
    from megatron_rl.monitor.correctness import Correctness
    from megatron_rl.records import Group


class Explanation(NamedTuple):
    """What the groups show, and what to do about it."""

    observation: str
    advice: tuple[Advice, ...] = ()


NO_ADVANTAGE = {
    "alone": Explanation(
        "Most of them have only one response, with no other to compare it with.", (Advice("Raise rollout.group_size."),)
    ),
    "crashed": Explanation(
        "In most of them every episode crashed.", (Advice("Read the causes in rollouts/, and fix the agent."),)
    ),
    "unscored": Explanation(
        "In most of them no response has a score.", (Advice("Read in rollouts/ what the rewards returned."),)
    ),
    "truncated": Explanation("In most of them every response is truncated before it earns a reward."),
    "wrong": Explanation(
        "In most of them every response is wrong.",
        (
            Advice(
                "Read some in rollouts/ and check that `rewards` can parse their answers, or ask for the right format "
                "in data.system_prompt."
            ),
            Advice("Otherwise use easier data.train or a larger rollout.group_size.", lowers="difficulty"),
        ),
    ),
    "right": Explanation(
        "In most of them every response is right, so these tasks are learned.",
        (
            Advice("Use harder data.train.", raises="difficulty"),
            Advice("To get more out of these tasks, raise rollout.temperature.", raises="exploration"),
        ),
    ),
    "decided": Explanation(
        "In most of them the same agent comes out ahead in every episode.",
        (Advice("Use starting positions in which each agent can win."),),
    ),
    "unknown": Explanation(
        "The cause is not clear from their rewards.",
        (
            Advice("Read some in rollouts/ and check that `rewards` tells better responses from worse ones."),
            Advice("If it does, raise rollout.group_size or rollout.temperature.", raises="exploration"),
        ),
    ),
}
"""Why groups have no advantage, by the result of `no_advantage_cause`."""


class GroupSummary(NamedTuple):
    """What the rules need of a step's groups. It is small, so it can outlive them."""

    no_advantage_cause: str
    truncation: Explanation
    truncated_are_ranked: bool
    """Whether the rewards tell truncated responses apart, so that the model can learn from those too."""


def summarize(groups: Sequence[Group]) -> GroupSummary:
    """Summarize a step's groups, of which there may be none."""
    return GroupSummary(no_advantage_cause(groups), explain_truncation(groups), _truncated_are_ranked(groups))


def explain_truncation(groups: Sequence[Group]) -> Explanation:
    """Name the limit that ended most of the truncated episodes, and say what to change."""
    from megatron_rl.records import LIMIT_NOTE  # It loads NumPy.

    length_limit = "rollout.max_new_tokens"
    truncated = [episode for group in groups for episode in group.attempts if episode.truncated]
    limits = [episode.steps[-1].notes.get(LIMIT_NOTE, length_limit) for episode in truncated]
    limit = statistics.mode(limits) if limits else length_limit
    if limit != length_limit:
        return Explanation(f"Most were ended by {limit}.", (Advice("Raise it.", raises="length"),))
    advice = Advice(f"Raise {length_limit}, or shorten them with data.enable_thinking=false.", raises="length")
    return Explanation("They reached the length limit, probably before their answer.", (advice,))


def _truncated_are_ranked(groups: Sequence[Group]) -> bool:
    """Return whether more than a few of the truncated responses earn more than the worst of them."""
    truncated = [episode for group in groups for episode in group.scored_attempts if episode.truncated]
    rewards = [episode.reward for episode in truncated]
    lowest = min(rewards, default=0)
    return sum(reward > lowest for reward in rewards) > 0.05 * len(rewards)


def no_advantage_cause(groups: Sequence[Group]) -> str:
    """Return the most common reason why these groups have no advantage, as a key of `NO_ADVANTAGE`."""
    from megatron_rl.monitor.correctness import by_data_set  # It loads NumPy.

    correctness_by_set = by_data_set(groups)
    causes = []
    for group in groups:
        if not group.rewards_differ:
            causes.append(_cause_in_group(group, correctness_by_set[group.data_set]))
    return statistics.mode(causes) if causes else "unknown"


def _cause_in_group(group: Group, correctness: Correctness | None) -> str:
    """Return why the rewards of one group are all equal."""
    episodes = group.attempts
    num_scored = len(group.scored_attempts)
    if all(episode.crashed for episode in episodes):
        return "crashed"
    if num_scored == 0:
        return "unscored"
    if num_scored == 1:
        return "alone"
    pass_rate = correctness.pass_rate(group) if correctness else None
    if pass_rate == 1:
        return "right"
    if all(episode.steps[-1].truncated for episode in episodes):
        return "truncated"
    if pass_rate == 0:
        return "wrong"
    if any(episode.agents_differ for episode in episodes):
        return "decided"
    return "unknown"
