"""`Rewards` scores trajectories with the configured rewards, and checks what they return. See docs/rewards.md."""

import asyncio
import inspect
import logging
from collections.abc import Sequence
from typing import Any

from megatron_rl.config import EnvConfig, RewardConfig, SandboxConfig
from megatron_rl.config.tasks import rewards_by_part
from megatron_rl.records import EpisodeResult, Task, Trajectory
from megatron_rl.rewards.arguments import ROW_COLUMNS, BuiltinConvention, Convention, RewardContext
from megatron_rl.rewards.builtin import BUILTINS, REWARD_CLASSES
from megatron_rl.rewards.code.cases import read_cases
from megatron_rl.rewards.scores import (
    agent_scores_hint,
    check_scores,
    is_no_score,
    read_notes,
    read_score,
    scored_agents,
)
from megatron_rl.rewards.worker import CallFailed, Workers
from megatron_rl.sandbox.services import Services
from megatron_rl.utils import clock, plugins
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges.errors import RunError, UserError

DEFAULT_SECONDS = EnvConfig().max_reward_seconds
_DOES_NOT_APPLY: dict[str, float] = {}
"""Stands for the None of a TRL-style reward. The other rewards still count, if there are any."""

logger = logging.getLogger(__name__)


class Rewards:
    """The rewards of one data set. A trajectory's reward is their weighted sum.

    `seconds` limits each call of a user's function.
    """

    def __init__(
        self, configs: Sequence[RewardConfig], services: Services | None = None, seconds: float = DEFAULT_SECONDS
    ) -> None:
        services = services or Services(SandboxConfig())
        self._rewards = {name: _Reward(config, services, seconds) for name, config in rewards_by_part(configs).items()}
        self._warn_once = WarnOnce(logger)
        self.reads_tests = any(config.name == "code" for config in configs)
        """Whether `check` depends on a row's values, and not only on which columns it has."""

    def __len__(self) -> int:
        return len(self._rewards)

    def check(self, task: Task) -> None:
        """Refuse a task that one of the rewards cannot score."""
        for reward in self._rewards.values():
            reward.check(task)

    async def score(
        self, task: Task, trajectories: list[Trajectory], reward_context: RewardContext | None = None
    ) -> None:
        """Score a group of episodes that have one trajectory each. See `score_episodes`."""
        await self.score_episodes(task, [EpisodeResult([trajectory]) for trajectory in trajectories], reward_context)

    async def score_episodes(
        self, task: Task, episodes: Sequence[EpisodeResult], reward_context: RewardContext | None = None
    ) -> None:
        """Score each episode's last trajectory, and give the results to the last trajectory of every trained agent.

        They are added to what the environment gave in `reward`, `reward_parts` and `notes`.
        """
        context = reward_context or RewardContext()
        trajectories = [episode.steps[-1] for episode in episodes]
        with context.stopwatch.running():
            calls = [reward.score(task, trajectories, context) for reward in self._rewards.values()]
            results = await asyncio.gather(*calls)
        for episode, *values in zip(episodes, *results, strict=True):
            paid_agents = [agent for value in values for agent in scored_agents(value)]
            self.warn_of_absent_agents(paid_agents, episode, task)
            last_steps = episode.last_steps
            for trajectory in last_steps:
                self._add(trajectory, values)
            check_scores(last_steps, task.origin)

    def warn_of_absent_agents(self, paid_agents: Sequence[str], episode: EpisodeResult, task: Task) -> None:
        """Warn once of each agent that is given a reward in an episode in which it has not replied."""
        present = dict.fromkeys(step.agent for step in episode.steps)
        for agent in paid_agents:
            if agent not in present:
                # This is no error, since a game may end before a player's first move.
                self._warn_once(
                    "On %s, a reward is for the agent %.80r, which has not replied in that episode. Such rewards are "
                    "dropped. If the name is wrong, use one of: %s.",
                    task.origin,
                    agent,
                    ", ".join(present),
                    key=agent,
                )

    def _add(self, trajectory: Trajectory, values: Sequence[Any]) -> None:
        """Add what each of the rewards returned for `trajectory`."""
        is_paid_by_environment = "env" in trajectory.reward_names or trajectory.reward != 0
        if values and all(value is _DOES_NOT_APPLY for value in values) and not is_paid_by_environment:
            trajectory.scored = False
        trajectory.reward_names += tuple(self._rewards)
        for (name, reward), value in zip(self._rewards.items(), values, strict=True):
            if is_no_score(value):
                trajectory.scored = False
            parts = read_score(value, trajectory.agent)
            trajectory.reward += reward.config.weight * parts.get("score", 0.0)
            trajectory.notes |= {f"{name}/{key}": text for key, text in read_notes(value).items()}
            for key, part in parts.items():
                if key == "score":
                    trajectory.reward_parts[name] = part
                elif key in self._rewards or key in trajectory.reward_parts:
                    trajectory.reward_parts[f"{name}/{key}"] = part
                else:
                    trajectory.reward_parts[key] = part


class _Reward:
    """One configured reward: its function, how that is called, and where it runs."""

    def __init__(self, config: RewardConfig, services: Services, seconds: float) -> None:
        self.config = config
        self._seconds = seconds
        self._has_timed_out = False
        self._is_builtin = config.name in BUILTINS

        title = f"The reward `{config.name}`"
        function = plugins.resolve(config.name, "reward", BUILTINS)
        options = config.options
        if config.name in REWARD_CLASSES:
            # Such a built-in is a class, which reads its options from the config.
            function = function(config)
            options = {}
        if inspect.isclass(function) or inspect.isbuiltin(function):
            raise UserError(f"{title} is not a Python function. Name a function or an instance.")
        if options and self._is_builtin:
            raise UserError(f"{title} takes no options. Remove them.")
        try:
            inspect.signature(function).bind_partial(**options)
        except TypeError as error:
            raise UserError(f"{title} does not fit its `options`: {error}.") from None
        if config.workers > 1 and plugins.is_async(function) and not hasattr(function, "workers"):
            raise UserError(f"{title} runs on the event loop, and not in `workers`. Remove that key.")

        self._call = function if plugins.is_async(function) else Workers(config.name, config.workers)
        convention = BuiltinConvention if self._is_builtin else Convention
        self._convention = convention(function, options | services.arguments_for(function, title))

    def check(self, task: Task) -> None:
        """Refuse a task that lacks an argument of the function, or whose columns make one ambiguous."""
        missing = self._convention.missing(task)
        if missing:
            raise UserError(
                f"The reward `{self.config.name}` needs `{missing[0]}`, which {task.origin} lacks. "
                + self._remedy_for_missing(missing[0], task)
            )
        ambiguous = self._convention.ambiguous(task)
        if ambiguous:
            name = ambiguous[0]
            raise UserError(
                f"The reward `{self.config.name}` has the parameter `{name}`, which could mean the run's value or the "
                f"column of that name in {task.origin}. Add the parameter `{ROW_COLUMNS}` to the function. Then "
                f'`{name}` is the run\'s value, and the column is {ROW_COLUMNS}["{name}"].'
            )
        if self._is_builtin and hasattr(self._call, "check"):
            self._call.check(task)
        if self.config.name == "code":
            try:
                read_cases(task)
            except ValueError as error:
                raise self._error(task, f"cannot use the tests: {error}") from None

    def _remedy_for_missing(self, parameter: str, task: Task) -> str:
        if parameter in ("answer", "ground_truth"):
            return "Give the row an answer, set data.answer_key to its column, or use a reward that needs none."
        offered = ", ".join(self._convention.offered(task, [], RewardContext()))
        return f"Add the column, give it in the reward's `options`, or use: {offered}, and those in docs/rewards.md."

    async def score(self, task: Task, trajectories: list[Trajectory], context: RewardContext) -> list[Any]:
        """Return what the function gives for each trajectory."""
        self.check(task)
        calls = self._convention.calls(task, trajectories, context)
        values = await asyncio.gather(*(self._run(task, arguments) for arguments in calls))
        if self._convention.scores_group:
            values = self._as_list(task, values[0], len(trajectories))
        return [self._checked(task, value) for value in values]

    async def _run(self, task: Task, arguments: dict[str, Any]) -> Any:
        """Call the function once, and turn its failure or timeout into a `UserError`."""
        try:
            # Each built-in has limits of its own, past which the answer is wrong.
            if self._is_builtin:
                return await self._call(**arguments)
            # Without this flag, every call that blocks the event loop would use up the limit again.
            if not self._has_timed_out:
                async with clock.limit(self._seconds):
                    return await self._call(**arguments)
            self._has_timed_out = True
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            if self._is_builtin and isinstance(error, UserError):
                raise
            cause = error if isinstance(error, CallFailed) else plugins.describe(error)
            raise self._error(task, f"failed with {cause}. Fix it, or return None where it has no score.") from None
        raise self._error(
            task, f"gave no score within env.max_reward_seconds ({self._seconds:g}). Fix it, or raise the limit."
        )

    def _as_list(self, task: Task, returned: Any, count: int) -> list[Any]:
        """Return the `count` scores in what a group's reward returned, which may be an array or a tensor."""
        scores = returned.tolist() if hasattr(returned, "tolist") else returned
        is_list = isinstance(scores, list | tuple)
        if is_list and len(scores) == count:
            return list(scores)
        got = f"{len(scores)} scores" if is_list else f"{scores!r:.80}"
        raise self._error(task, f"returned {got}. It must return a list of {count}, one per response.")

    def _checked(self, task: Task, value: Any) -> Any:
        if value is None and self._convention.is_trl:
            return _DOES_NOT_APPLY
        if not is_no_score(value) and "score" not in read_score(value):
            problem = f"returned {value!r:.80}. It must be a finite number, a dict with one in `score`, or None."
            raise self._error(task, problem + agent_scores_hint(value))
        return value

    def _error(self, task: Task, problem: str) -> UserError:
        return UserError(f"On {task.origin}, the reward `{self.config.name}` {problem}")
