"""`Rewards` scores trajectories with the configured rewards, and checks what they return. See docs/rewards.md."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Any

from megatron_rl.config import RewardConfig, SandboxConfig
from megatron_rl.records import Task, Trajectory
from megatron_rl.rewards.arguments import Convention
from megatron_rl.rewards.builtin import BUILTINS
from megatron_rl.rewards.code import code_reward, read_cases
from megatron_rl.rewards.scores import read_score
from megatron_rl.rewards.worker import CallFailed, Worker
from megatron_rl.sandbox.services import Services
from megatron_rl.utils import plugins
from model_bridges.errors import RunError, UserError


class Rewards:
    def __init__(self, configs: Sequence[RewardConfig], services: Services | None = None) -> None:
        self._rewards: dict[str, _Reward] = {}
        for position, config in enumerate(configs, 1):
            name = config.name.rpartition(":")[2]
            self._rewards[f"{name}_{position}" if name in self._rewards else name] = _Reward(
                config, services or Services(SandboxConfig())
            )

    def check(self, task: Task) -> None:
        """Refuse a task that lacks something that a reward needs."""
        for reward in self._rewards.values():
            reward.check(task)

    async def score(self, task: Task, trajectories: list[Trajectory]) -> None:
        """Add to each trajectory's `reward` and `reward_parts`, which hold what the environment gave."""
        results = await asyncio.gather(*(reward.score(task, trajectories) for reward in self._rewards.values()))
        for trajectory, *scores in zip(trajectories, *results, strict=True):
            for (name, reward), parts in zip(self._rewards.items(), scores, strict=True):
                trajectory.reward += reward.config.weight * parts.get("score", 0.0)
                for key, value in parts.items():
                    taken = key in self._rewards or key in trajectory.reward_parts
                    trajectory.reward_parts[name if key == "score" else f"{name}/{key}" if taken else key] = value


class _Reward:
    def __init__(self, config: RewardConfig, services: Services) -> None:
        self.config = config
        function = plugins.resolve(config.name, "reward", BUILTINS | {"code": code_reward})
        if inspect.isclass(function) or inspect.isbuiltin(function):
            raise UserError(f"The reward `{config.name}` is not a Python function. Name a function or an instance.")
        self._call = function if plugins.is_async(function) else Worker(config.name)
        self._convention = Convention(function, services.wanted_by(function, f"The reward `{config.name}`"))

    def check(self, task: Task) -> None:
        if missing := self._convention.missing(task):
            remedy = (
                "Give the row an answer, set data.answer_key to its column, or use a reward that needs none."
                if missing[0] in ("answer", "ground_truth")
                else f"Add the column, or use the names on offer: {', '.join(self._convention.offered(task, []))}."
            )
            raise UserError(
                f"The reward `{self.config.name}` needs `{missing[0]}`, which {task.origin} lacks. {remedy}"
            )
        if self._call is code_reward:
            try:
                read_cases(task.answer or "")
            except ValueError as error:
                raise self._error(task, f"cannot read the tests: {error}") from None

    async def score(self, task: Task, trajectories: list[Trajectory]) -> list[dict[str, float]]:
        """For each trajectory, `score` and any further numbers; nothing where the reward does not apply."""
        self.check(task)
        values = await asyncio.gather(*(self._run(task, call) for call in self._convention.calls(task, trajectories)))
        if self._convention.scores_group:
            values = values[0].tolist() if hasattr(values[0], "tolist") else values[0]
            if not isinstance(values, list | tuple) or len(values) != len(trajectories):
                got = f"{len(values)} scores" if isinstance(values, list | tuple) else f"{values!r:.80}"
                raise self._error(
                    task, f"returned {got}. It must return a list of {len(trajectories)}, one a response."
                )
        return [self._parts(task, value) for value in values]

    async def _run(self, task: Task, arguments: dict[str, Any]) -> Any:
        try:
            return await self._call(**arguments)
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            cause = error if isinstance(error, CallFailed) else plugins.describe(error)
            raise self._error(task, f"failed with {cause}. Mend it so that it scores every response.") from None

    def _parts(self, task: Task, value: Any) -> dict[str, float]:
        if value is None and self._convention.is_trl:
            return {}
        if "score" not in (parts := read_score(value)):
            raise self._error(
                task, f"returned {value!r:.80}. It must be a finite number, or a dict with one in `score`."
            )
        return parts

    def _error(self, task: Task, problem: str) -> UserError:
        return UserError(f"On {task.origin}, the reward `{self.config.name}` {problem}")
