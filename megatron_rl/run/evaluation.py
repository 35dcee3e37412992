"""This module samples the held-out prompts during training."""

import logging
from collections.abc import Sequence

from megatron_rl.config import Config
from megatron_rl.data.sources import Split
from megatron_rl.monitor import correctness
from megatron_rl.records import Group
from megatron_rl.rollout import held_out
from megatron_rl.rollout.collector import Collector
from megatron_rl.rollout.teacher_prompts import TeacherPrompts, prompt_function
from megatron_rl.run.batch_source import data_key
from megatron_rl.run.collecting import make_collector, make_renderer
from megatron_rl.run.engine_manager import EngineManager
from model_bridges.hf.checkpoint import HFCheckpoint

logger = logging.getLogger(__name__)


class HeldOutSampler:
    """Samples the held-out prompts of all data sets."""

    def __init__(self, config: Config, collector: Collector, engines: EngineManager) -> None:
        self._config = config
        self._collector = collector
        self._engines = engines
        self._sets_without_accuracy: set[str] = set()

    async def sample(self, step: int) -> list[Group]:
        """Return a scored group for each prompt. The engines must have their weights. This is collective."""
        if not self._collector.sets["eval"]:
            return []
        config = self._config
        groups = await held_out.sample_held_out(config.eval, config.seed, self._collector, self._engines.router, step)
        note_sets_without_accuracy(groups, already_noted=self._sets_without_accuracy)
        return groups


def note_sets_without_accuracy(groups: Sequence[Group], *, already_noted: set[str]) -> None:
    """Log which data sets have no correctness score, and add their names to `already_noted`."""
    for name, judge in correctness.by_data_set(groups).items():
        if judge is None and name not in already_noted:
            already_noted.add(name)
            logger.info("%s has no accuracy. %s", data_key(name, "eval"), correctness.ACCURACY_HELP)


def load_prompts(config: Config, model: HFCheckpoint, splits: Sequence[Split]) -> Collector:
    """Read and check the data of `splits` and any teacher's prompt, and log one prompt as the model reads it."""
    renderer = make_renderer(config, model)
    max_positions = model.architecture.max_positions
    collector = make_collector(config, renderer, max_positions, splits)
    collector.show_example()
    for data_set in collector.all_sets:
        teacher = config.teachers.get(data_set.name) or config.teacher
        if teacher.prompt:
            prompts = TeacherPrompts(prompt_function(teacher.prompt, config.algorithm.options), renderer, max_positions)
            prompts.try_out(next(collector.prompts(data_set, data_set.tasks)))
            collector.after_scoring[data_set.name] = prompts.attach
    return collector
