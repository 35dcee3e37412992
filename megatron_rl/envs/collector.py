"""Tasks -> groups of scored trajectories, on all ranks."""

import asyncio
import functools
import inspect
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_rl import plugins
from megatron_rl.config import Config
from megatron_rl.data import TaskSet
from megatron_rl.envs.chat import Chat
from megatron_rl.envs.episode import Episode, single_turn
from megatron_rl.envs.rewards import Rewards
from megatron_rl.records import Group, Task, Trajectory
from megatron_rl.rollout.engine import Engine
from megatron_rl.rollout.protocol import Request
from model_bridges import world
from model_bridges.errors import RunError, UserError

CHECKED_ROWS = 64
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    group_size: int
    temperature: float
    top_p: float
    top_k: int


@dataclass(frozen=True)
class Prompt:
    task: Task
    tokens: list[int]


class Collector:
    def __init__(self, config: Config, chat: Chat, max_positions: int) -> None:
        self._config, self._chat, self._rewards = config, chat, Rewards(config.rewards)
        self._environment = plugins.resolve(config.env.name, "environment", {"single_turn": single_turn})
        if not inspect.iscoroutinefunction(self._environment):
            raise UserError(f"The environment `{config.env.name}` must be `async def name(episode)`.")
        self.max_length = min(max_positions, config.data.max_prompt_tokens + config.rollout.max_new_tokens)
        self._prompt_limit = min(config.data.max_prompt_tokens, self.max_length - 1)
        self._skipped = False

    def check(self, tasks: TaskSet) -> int:
        """Meet the data's problems before a model loads. Returns the tokens of the longest prompt that was seen."""
        for task in tasks[:CHECKED_ROWS]:
            self._rewards.check(task)
        prompts = self.prompts(tasks[index] for index in sorted(tasks.longest(CHECKED_ROWS)))
        longest = max((len(prompt.tokens) for prompt in prompts), default=self._prompt_limit)
        if next(self.prompts(tasks), None) is None:
            raise UserError(f"Every prompt in {tasks.source} is over data.max_prompt_tokens. Raise it.")
        return longest

    def prompts(self, tasks: Iterable[Task]) -> Iterator[Prompt]:
        for task in tasks:
            tokens = self._chat.prompt(task)
            if len(tokens) <= self._prompt_limit:
                yield Prompt(task, tokens)
                continue
            by_config = self._prompt_limit == self._config.data.max_prompt_tokens
            limit = f"{'data.max_prompt_tokens' if by_config else "the model's context"} ({self._prompt_limit})"
            problem = f"{task.origin} has a prompt of {len(tokens)} tokens, over {limit}"
            if self._config.data.overlong_prompts == "error":
                raise UserError(f"{problem}. Raise the limit, or set data.overlong_prompts=skip.")
            if not self._skipped:
                logger.warning("%s. It is skipped, as is any other such row.", problem)
                self._skipped = True

    async def collect(
        self, engine: Engine, prompts: Sequence[Prompt], sampling: Sampling, seed: Sequence[int]
    ) -> list[Group]:
        """All ranks call this together, and all get every group."""
        tp = engine.placement.tp
        own = range(world.rank() // tp, len(prompts), world.size() // tp) if engine.placement.leads else range(0)
        with world.sharing_errors():
            runs = (self._group(engine, slot, prompts[i], sampling, [*seed, i]) for slot, i in enumerate(own))
            finished = dict(zip(own, await asyncio.gather(*runs), strict=True))
        everyones = dict(itertools.chain.from_iterable(part.items() for part in world.gather(finished)))
        return [Group(f"{index}: {prompt.task.origin}", everyones[index]) for index, prompt in enumerate(prompts)]

    async def _group(
        self, engine: Engine, slot: int, prompt: Prompt, sampling: Sampling, seed: Sequence[int]
    ) -> list[Trajectory]:
        rollout = self._config.rollout
        request = functools.partial(
            Request,
            prompt.tokens,
            min(rollout.max_new_tokens, self.max_length - len(prompt.tokens)),
            sampling.temperature,
            sampling.top_p,
            sampling.top_k,
            () if rollout.ignore_eos else self._chat.stop_tokens,
        )
        episodes = [
            Episode(prompt.task, request(own), self._chat, functools.partial(engine.generate, group=slot))
            for own in np.random.SeedSequence(seed).generate_state(sampling.group_size).tolist()
        ]
        trajectories = await asyncio.gather(*map(self._play, episodes))
        await self._rewards.score(prompt.task, trajectories)
        return trajectories

    async def _play(self, episode: Episode) -> Trajectory:
        place = f"On {episode.task.origin}, the environment `{self._config.env.name}`"
        try:
            await self._environment(episode)
        except (UserError, RunError):
            raise
        except Exception as error:
            raise UserError(f"{place} failed with {plugins.describe(error)}.") from None
        if episode._trajectory is None:
            raise UserError(f"{place} never called `await episode.generate()`.")
        return episode._trajectory
