"""In DAPO's dynamic sampling a step trains on groups whose outcomes differ, and samples until it has enough."""

import itertools
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from megatron_rl.config import RolloutConfig
from megatron_rl.monitor import correctness
from megatron_rl.monitor.summary import describe_rewards
from megatron_rl.records import Group
from megatron_rl.utils.warn_once import WarnOnce

logger = logging.getLogger(__name__)


type SampleGroups = Callable[[int, int], Awaitable[list[Group]]]
"""Takes `count` and `first`, and returns groups for the next `count` prompts, numbered from `first`."""


class DynamicSampling:
    """Samples in rounds until a step has enough groups. Every rank has the same groups, and so decides alike."""

    def __init__(self, rollout: RolloutConfig, rounds: int) -> None:
        self._wanted = rollout.prompts_per_step
        self._max_rounds = rounds
        self._max_staleness = rollout.max_staleness
        self._warn_once = WarnOnce(logger)
        self._surplus: list[tuple[int, Group]] = []
        """Unused groups, oldest first, each with the step that sampled it. A resumed run starts without any."""

    async def collect(self, step: int, sample: SampleGroups) -> tuple[list[Group], dict[str, float]]:
        """Return the groups to train on in `step`, and metrics. This is collective."""
        carried = [(began, group) for began, group in self._surplus if step - began <= self._max_staleness]
        kept: list[tuple[int, Group]] = []
        sampled: list[Group] = []
        last_round: list[Group] = []
        for round_index in itertools.count():
            missing = self._wanted - len(carried) - len(kept)
            has_something = carried or kept or last_round
            if missing <= 0 or (round_index >= self._max_rounds and has_something):
                break
            groups = await sample(self._round_size(missing, kept=len(kept), sampled=len(sampled)), len(sampled))
            sampled += groups
            # A group that was started ahead has waited too long if a step was filled from the surplus alone.
            last_round = [group for group in groups if step - _first_step(group, step) <= self._max_staleness]
            judges = correctness.by_data_set(sampled)
            for group in last_round:
                if _outcomes_differ(group, judges[group.data_set]):
                    kept.append((_first_step(group, step), group))

        available = carried + kept
        used = available[: self._wanted]
        self._surplus = available[self._wanted :]
        if len(used) < self._wanted:
            self._warn_once(
                "At step %d, only %d of %d sampled groups had unequal outcomes, so the step is smaller than "
                "rollout.prompts_per_step; see groups_kept in metrics.jsonl. The tasks are too hard or too easy. "
                "Change them, or raise rollout.group_size or algorithm.max_sampling_rounds.",
                step,
                len(kept),
                len(sampled),
            )
        groups = [
            group if began == step else replace(group, name=f"{group.name} (from step {began})")
            for began, group in used
        ]
        metrics: dict[str, float] = {
            "groups_sampled": len(sampled),
            "groups_kept": len(used),
            "staleness_max": max((step - began for began, _ in used), default=0),
        }
        # The kept groups' mean reward stays in the middle however much the model learns, so all groups' is reported.
        return groups or last_round, metrics | describe_rewards(sampled or groups)

    def _round_size(self, missing: int, *, kept: int, sampled: int) -> int:
        """Return how many groups to sample, given that `kept` of this step's `sampled` groups were useful."""
        if not kept:
            return self._wanted
        # A round lasts as long as its longest episode, so it asks for more than the yield so far suggests.
        return min(self._wanted, math.ceil(1.5 * missing / (kept / sampled)))


def _outcomes_differ(group: Group, judge: correctness.Correctness | None) -> bool:
    """Compare the trained episodes by their correctness score, or by their reward if the data set has none."""
    if judge is None:
        return group.rewards_differ
    return len({judge.score(episode) for episode in group.scored_attempts}) > 1


def _first_step(group: Group, step: int) -> int:
    """Return the step whose weights sampled the group's first token."""
    versions = [version for trajectory in group.trajectories for version in trajectory.version_counts]
    return min(versions) + 1 if versions else step
