"""Crashed episodes: which errors count as a crash, what a crash costs, and how many of them stop the run.

An episode that crashes after the model has replied is trained with a penalty, since the reply is the likely cause.
One that crashes before any reply, or while the run is shutting down, is dropped.
"""

import logging
import re

from megatron_rl.records import Group, Trajectory, split_by_agent
from megatron_rl.utils import preemption
from model_bridges.errors import RunError, UserError

_PARSE_ERROR_NAME = re.compile(
    r"Parse|Parsing|JSONDecode|YAMLError|ValidationError|ModelBehavior|FinishReasonError|InstructorRetry"
)
"""Matches the classes that client libraries raise for a reply that they cannot read. They share no base class."""
IN_TRAINING = (
    "An episode that crashes after a reply gets the lowest reward of its group, at most 0. One that crashes earlier is "
    "dropped. crashed_frac counts both, and rollouts/ has the causes."
)
"""What becomes of a crashed episode in a training run."""
logger = logging.getLogger(__name__)


def is_parse_error(error: BaseException) -> bool:
    """Return whether `error`, or an error that caused it, says that a text could not be parsed or validated."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_parse_error(member) for member in error.exceptions)
    if any(_PARSE_ERROR_NAME.search(kind.__name__) for kind in type(error).__mro__):
        return True
    return error.__cause__ is not None and is_parse_error(error.__cause__)


def penalize_crashes(trajectories: list[Trajectory]) -> None:
    """Give each episode of a group that crashed after a reply the group's lowest reward, or 0 if that is lower.

    With several agents, each gets the lowest reward of that same agent.
    """
    if preemption.stop_requested():
        return
    for parts in split_by_agent(Group("", trajectories).attempts).values():
        rewards = [part.reward for part in parts if part.scored and not part.crashed]
        penalty = min([0.0, *rewards])
        for part in parts:
            has_replied = any(step.sampled_tokens for step in part.steps)
            if part.crashed and has_replied:
                # The penalty replaces any rewards that the environment gave before the crash.
                for step in part.steps:
                    step.reward = 0.0
                    step.scored = True
                part.steps[-1].reward = penalty


class CrashCounter:
    """Counts one rank's crashed episodes, and stops the run when there is nothing left to learn from.

    Episodes are counted in the order in which they started. Crashes tend to finish first, so in the order of
    finishing they would look like a streak.

    `consequence` is logged at the first crash. It says what becomes of such episodes.
    """

    def __init__(self, max_crashes: int, consequence: str = IN_TRAINING) -> None:
        self._consequence = consequence
        self._max_crashes = max_crashes
        self._num_started = 0
        self._crashed: set[int] = set()
        """The numbers of the episodes that crashed."""
        self._dropped: dict[int, str] = {}
        """The row of each episode that crashed before any reply, by the episode's number."""

    def start_episode(self) -> int:
        """Return the number of an episode that starts now."""
        self._num_started += 1
        return self._num_started

    def record_crash(self, number: int, row: str, cause: str, *, has_replied: bool = False) -> None:
        """Count the crash of episode `number`, and raise an error if the run should stop.

        With N as `max_crashes`, it stops when N of the last 2N episodes were dropped, or when all 2N crashed. It also
        stops when every episode so far was dropped, on more than one row.
        """
        if preemption.may_have_ended_children():
            # A signal to the job killed the agents. Dropping their episodes would train on only the quick ones.
            raise RunError(f"An episode ended early, so this step is abandoned. {cause}")
        if not self._crashed:
            logger.warning("%s\n%s", cause, self._consequence)
        self._crashed.add(number)
        if not has_replied:
            self._dropped[number] = row

        self._stop_if_too_many(number, cause)

    def _stop_if_too_many(self, number: int, cause: str) -> None:
        window_size = 2 * self._max_crashes
        # An early episode is judged among the first 2N. Otherwise an agent that always hangs would have to do so for
        # a whole step before the run stops.
        last = min(window_size, self._num_started) if number <= window_size else self._num_started
        window = range(max(1, last - window_size + 1), last + 1)
        num_crashed = len(self._crashed.intersection(window))
        num_dropped = len([episode for episode in window if episode in self._dropped])

        never_replied = len(self._dropped) == self._num_started
        fails_on_every_row = never_replied and len(set(self._dropped.values())) > 1
        if num_dropped >= self._max_crashes or num_crashed == window_size or fails_on_every_row:
            remedy = "Fix the agent." if never_replied else "Fix the agent, or raise env.max_crashes."
            raise UserError(f"{num_crashed} of {len(window)} episodes in a row crashed. {remedy}\n{cause}")
