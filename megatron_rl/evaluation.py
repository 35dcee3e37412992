"""Accuracy on held-out prompts, during training and as the `eval` command."""

import itertools
import logging
import math
from collections.abc import Sequence
from statistics import fmean

import torch

from megatron_rl.config import Config
from megatron_rl.data import TaskSet, load_tasks
from megatron_rl.envs.chat import Chat
from megatron_rl.envs.collector import Collector, Sampling
from megatron_rl.monitor.summary import describe_groups
from megatron_rl.records import Group, Trajectory
from megatron_rl.rollout.engine import Engine
from megatron_rl.rollout.placement import Demand, place
from megatron_rl.rollout.replay import write_rollouts
from megatron_rl.starting import starting_model
from megatron_rl.training.memory import Footprint
from model_bridges import world
from model_bridges.errors import UserError
from model_bridges.weights import StoredWeights

Z = 1.96
CORRECTNESS = ("acc", "math", "exact")
logger = logging.getLogger(__name__)


async def evaluate_model(config: Config) -> dict[str, float]:
    """The model at `model.path`, without a trainer."""
    if config.data.eval is None or config.rollout.engine == "replay":
        raise UserError("eval needs data.eval, and an engine that samples. Set data.eval to a file or a hub id.")
    world.join()
    with world.sharing_errors():
        tasks = load_tasks(config.data.eval, config.data, "eval")
    source = starting_model(config)
    model = source.architecture
    collector = Collector(config, Chat(source.folder, config, model.vocab), model.max_positions)
    count = min(len(tasks), config.eval.max_prompts or len(tasks)) * config.eval.samples
    placement = place(
        config, source.folder, model, Demand(count, collector.check(tasks), collector.max_length), Footprint()
    )
    logger.info("Evaluating %s on %s. Engine: %s.", config.model.path, tasks.source, placement.describe())
    with Engine(placement, config.output_dir / "logs") as engine:
        await engine.started()
        await engine.load_weights(StoredWeights(source, getattr(torch, config.model.dtype)), config.seed, version=0)
        groups = await sample_held_out(config, collector, engine, tasks)
    if world.rank() == 0:
        write_rollouts(config.output_dir / "eval_samples.jsonl", 1, groups)
    return scores(groups)


async def sample_held_out(config: Config, collector: Collector, engine: Engine, tasks: TaskSet) -> list[Group]:
    settings = config.eval
    prompts = list(itertools.islice(collector.prompts(tasks), settings.max_prompts))
    sampling = Sampling(settings.samples, settings.temperature, settings.top_p, top_k=0)
    return await collector.collect(engine, prompts, sampling, [config.seed, 0])


def scores(groups: Sequence[Group]) -> dict[str, float]:
    shares = [fmean(map(_is_correct, group.trajectories)) for group in groups]
    accuracy, samples = fmean(shares), len(groups[0].trajectories)
    low, high = wilson_interval(accuracy, len(groups))
    return {
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        f"mean@{samples}": accuracy,
        f"pass@{samples}": fmean(share > 0 for share in shares),
        "prompts": len(groups),
        **describe_groups(groups),
    }


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """95%. Only prompts count as trials, since samples of one prompt are not independent."""
    centre = share + Z**2 / (2 * count)
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / (1 + Z**2 / count)), min(1.0, (centre + spread) / (1 + Z**2 / count))


def _is_correct(trajectory: Trajectory) -> bool:
    """By a reward that judges correctness if there is one, so that marks for format do not count."""
    parts = trajectory.reward_parts
    return next((parts[name] for name in CORRECTNESS if name in parts), trajectory.reward) >= 1
