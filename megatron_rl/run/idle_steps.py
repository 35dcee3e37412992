"""This module notices a run whose steps teach the model nothing, and says why."""

from collections.abc import Mapping, Sequence

from megatron_rl.config import Config
from megatron_rl.monitor import correctness
from megatron_rl.monitor.diagnosis.findings import with_advice
from megatron_rl.monitor.diagnosis.groups import NO_ADVANTAGE, explain_truncation, no_advantage_cause
from megatron_rl.records import CRASH_NOTE, Group, split_by_agent

QUOTED_CHARS = 500

type Metrics = Mapping[str, float | None]


class IdleSteps:
    """Counts the idle steps in a row. A step is idle if it makes no update, or one that no reward had a part in.

    Every rank has the same metrics and rewards, and so reaches the same verdict.
    """

    def __init__(self, config: Config) -> None:
        algorithm = config.algorithm
        self._limit = config.train.max_idle_steps
        self._updates_per_step = config.train.updates_per_step
        # A KL loss is not among these, as it only pulls back towards the reference.
        self._learns_without_advantage = bool(algorithm.entropy_coef or algorithm.teacher_coef or ":" in algorithm.loss)
        self._compares_with_critic = algorithm.advantage == "gae" and algorithm.discount == 1
        self._steps = 0
        self._useful_steps = 0
        self._causes: list[str] = []
        """One for each of the idle steps in a row."""
        self._groups: Sequence[Group] = ()
        """Those of the latest idle step."""
        self._all_right = True

    def observe(self, metrics: Metrics, groups: Sequence[Group]) -> None:
        """Count a step whose update is over."""
        self._steps += 1
        cause = self._idle_cause(metrics, groups)
        if cause is None:
            self._useful_steps += 1
            self._causes = []
            self._groups = ()
            self._all_right = True
        else:
            self._causes.append(cause)
            self._groups = groups
            self._all_right &= correctness.all_are_correct(groups)

    @property
    def count(self) -> int:
        """The idle steps in a row, up to the latest."""
        return len(self._causes)

    @property
    def never_learned(self) -> bool:
        return self._steps > 0 and self._useful_steps == 0

    @property
    def is_solved(self) -> bool:
        """Whether the limit is reached because every response was right."""
        return self._is_at_limit and self._all_right

    @property
    def is_stuck(self) -> bool:
        """Whether the limit is reached for any other cause."""
        return self._is_at_limit and not self._all_right

    def explain(self, diagnosed_cause: str | None = None) -> str:
        """Say why the latest steps were idle, and what to change.

        `diagnosed_cause` is what the run's curves show. It counts first, unless the episodes themselves failed.
        """
        if self._all_right:
            return "Every response was right."
        cause = max(self._causes, key=self._causes.count)
        if diagnosed_cause and cause not in ("unscored", "crashed"):
            return diagnosed_cause
        if cause == "not finite":
            return "Their gradients were not finite. Lower optimizer.lr, and look for extreme rewards in rollouts/."
        if cause == "masked":
            return "Every response was truncated, and algorithm.mask_truncated leaves those out. " + self._truncation()
        if cause == "no gradient":
            return "Their gradients were 0, although rewards differed. Check the loss and its masks."
        if cause == "one reward":
            return (
                "All episodes of a step got the same reward, so the advantages were only the critic's errors. Read "
                "some in rollouts/, and check that `rewards` tells better responses from worse ones."
            )
        if cause == "right":
            return "Each group's responses got the same reward, and most were right. Use harder data.train."
        explanation = f"No group had an advantage. {with_advice(*NO_ADVANTAGE[cause])}"
        if cause == "truncated":
            return f"{explanation} {self._truncation()}"
        return explanation + (self._latest_failure() if cause in ("unscored", "crashed") else "")

    @property
    def _is_at_limit(self) -> bool:
        if not self._limit or self.count < self._limit:
            return False
        if not self._useful_steps or set(self._causes[-self._limit :]) <= {"unscored", "crashed", "not finite"}:
            return True
        # With few prompts in a step, some steps are idle by chance. A run that has had many waits longer.
        useful_share = self._useful_steps / (self._steps - self.count)
        return self.count * useful_share >= self._limit

    def _idle_cause(self, metrics: Metrics, groups: Sequence[Group]) -> str | None:
        if (metrics.get("skipped_updates") or 0) >= self._updates_per_step:
            return "not finite"
        if self._compares_with_critic and not self._learns_without_advantage and _have_one_reward(groups):
            return "one reward"
        has_gradient = metrics.get("grad_norm") != 0
        has_advantage = metrics.get("zero_advantage_frac") != 1
        if has_gradient and (has_advantage or self._learns_without_advantage):
            return None
        if not has_advantage:
            return no_advantage_cause(groups)
        return "masked" if metrics.get("truncated_frac") == 1 else "no gradient"

    def _truncation(self) -> str:
        return with_advice(*explain_truncation(self._groups))

    def _latest_failure(self) -> str:
        """Quote the notes of the latest episode that failed on this rank, such as a judge's error."""
        for group in reversed(self._groups):
            for trajectory in group.trajectories:
                has_failed = not trajectory.scored or CRASH_NOTE in trajectory.notes
                notes = "; ".join(f"{name}: {text}" for name, text in trajectory.notes.items() if text)
                if has_failed and notes:
                    return f"\nThe latest was on {group.origin}. {notes[:QUOTED_CHARS]}"
        return ""


def _have_one_reward(groups: Sequence[Group]) -> bool:
    """Return whether there are several scored episodes, and each agent has the same reward in all of them."""
    episodes = [episode for group in groups for episode in group.scored_attempts]
    of_agents = split_by_agent(episodes).values()
    return len(episodes) > 1 and all(len({part.reward for part in parts}) == 1 for parts in of_agents)
