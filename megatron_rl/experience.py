"""Where a step's groups come from: an engine that samples them, or a recording."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Protocol

from megatron_rl import evaluation
from megatron_rl.config import Config
from megatron_rl.data import data_warnings, draw, load_tasks
from megatron_rl.envs.chat import Chat
from megatron_rl.envs.collector import Collector, Sampling
from megatron_rl.records import Group, Task
from megatron_rl.rollout.engine import Engine
from megatron_rl.rollout.placement import Demand, place
from megatron_rl.rollout.replay import Replay
from megatron_rl.training.memory import footprint
from model_bridges import world
from model_bridges.errors import UserError
from model_bridges.layout import Layout
from model_bridges.pretrained import Pretrained
from model_bridges.weights import Weights

DEFAULT_STEPS = 100
logger = logging.getLogger(__name__)


class Experience(Protocol):
    """Making one checks its input and starts nothing."""

    steps: int
    tasks_drawn: int
    description: str
    needs_memory: bool
    """The trainer should give back what it can before a sync."""

    def start(self, stack: contextlib.ExitStack) -> None: ...

    async def started(self) -> None: ...

    async def load_weights(self, weights: Weights, version: int) -> None: ...

    async def collect(self, step: int) -> list[Group]: ...

    async def evaluate(self) -> dict[str, float] | None: ...

    async def rest(self) -> None: ...


class Sampled:
    def __init__(self, config: Config, source: Pretrained, layout: Layout, tasks_drawn: int) -> None:
        data, rollout, model = config.data, config.rollout, source.architecture
        if data.train is None:
            raise UserError("data.train is not set. Set it to a file or a hub id.")
        self._config, self.tasks_drawn = config, tasks_drawn
        self._train = load_tasks(data.train, data, "train")
        self._eval = None if data.eval is None else load_tasks(data.eval, data, "eval")
        for warning in data_warnings(self._train, self._eval):
            logger.warning(warning)
        self._collector = Collector(config, Chat(source.folder, config, model.vocab), model.max_positions)
        longest = max(self._collector.check(tasks) for tasks in (self._train, self._eval) if tasks)
        self._prompts = self._collector.prompts(self._draw())
        self.steps = _steps(config, len(self._train) / rollout.prompts_per_step, DEFAULT_STEPS)

        demand = Demand(rollout.prompts_per_step * rollout.group_size, longest, self._collector.max_length)
        length = longest + rollout.max_new_tokens
        tokens = max(length, min(config.train.max_tokens_per_microbatch, demand.sequences * length))
        trainer = footprint(config, model, layout, world.size(), tokens)
        self._placement = place(config, source.folder, model, demand, trainer)
        self.description, self.needs_memory = self._placement.describe(), self._placement.sleeps

    def start(self, stack: contextlib.ExitStack) -> None:
        self.engine = stack.enter_context(Engine(self._placement, self._config.output_dir / "logs"))

    async def started(self) -> None:
        await self.engine.started()

    async def load_weights(self, weights: Weights, version: int) -> None:
        await self.engine.load_weights(weights, self._config.seed, version)

    async def collect(self, step: int) -> list[Group]:
        rollout = self._config.rollout
        prompts = list(itertools.islice(self._prompts, rollout.prompts_per_step))
        sampling = Sampling(rollout.group_size, rollout.temperature, rollout.top_p, rollout.top_k)
        return await self._collector.collect(self.engine, prompts, sampling, [self._config.seed, step])

    async def evaluate(self) -> dict[str, float] | None:
        if self._eval is None:
            return None
        return evaluation.scores(
            await evaluation.sample_held_out(self._config, self._collector, self.engine, self._eval)
        )

    async def rest(self) -> None:
        await self.engine.rest()

    def _draw(self) -> Iterator[Task]:
        for index in draw(len(self._train), self.tasks_drawn, self._config.seed, self._config.data.shuffle):
            self.tasks_drawn += 1
            yield self._train[index]


class Recorded:
    description, needs_memory = "replay", False

    def __init__(self, config: Config, source: Pretrained, layout: Layout, tasks_drawn: int) -> None:
        assert config.rollout.replay_path is not None
        self._replay = Replay(config.rollout.replay_path, source.architecture.vocab)
        if config.algorithm.correction != "none" and not self._replay.has_logprobs:
            raise UserError(f"algorithm.correction needs `logprobs` on every line of {config.rollout.replay_path}.")
        last = self._replay.last_step
        self.steps, self.tasks_drawn = _steps(config, last or 1, last or DEFAULT_STEPS), tasks_drawn
        for step in range(1, self.steps + 1):
            self._replay.groups(step)

    def start(self, stack: contextlib.ExitStack) -> None:
        pass

    async def started(self) -> None:
        pass

    async def load_weights(self, weights: Weights, version: int) -> None:
        pass

    async def collect(self, step: int) -> list[Group]:
        return self._replay.groups(step)

    async def evaluate(self) -> None:
        return None

    async def rest(self) -> None:
        pass


def _steps(config: Config, per_epoch: float, default: int) -> int:
    by_epochs = config.train.epochs and math.ceil(config.train.epochs * per_epoch)
    return int(min(filter(None, (config.train.steps, by_epochs)), default=default))
