"""This module samples the held-out prompts, and scores the result."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean

from megatron_rl.config import EvalConfig
from megatron_rl.engines.router import Router
from megatron_rl.monitor import correctness
from megatron_rl.monitor.paired import Z, distinct_prompts
from megatron_rl.monitor.summary import describe_groups, has_rewards, overall_and_by_set, without_rewards
from megatron_rl.records import Group
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rollout.collector import Collector, Prompt, Sampling
from megatron_rl.rollout.queue import RolloutQueue
from megatron_rl.utils.progress import phase


async def sample_held_out(
    settings: EvalConfig, seed: int, collector: Collector, engine: Router, step: int = 0
) -> list[Group]:
    """Return a scored group for each held-out prompt. The seeds are the same at every step. This is collective."""
    prompts = select_prompts(settings, collector)
    sampling = sampling_for(settings, step=step)
    queue = RolloutQueue(collector, engine)
    for index, prompt in enumerate(prompts):
        queue.start(index, prompt, sampling, seed_of_prompt(seed, index))
    with phase("Evaluating"):
        return await queue.take(len(prompts))


def select_prompts(settings: EvalConfig, collector: Collector) -> list[Prompt]:
    """Return the prompts that an evaluation samples, of all data sets."""
    return [
        prompt
        for data_set in collector.sets["eval"]
        for prompt in itertools.islice(collector.prompts(data_set, data_set.tasks), settings.max_prompts)
    ]


def sampling_for(settings: EvalConfig, *, step: int) -> Sampling:
    """Return how the evaluation at `step` samples and scores a group."""
    reward_context = RewardContext(step, is_eval=True)
    return Sampling(settings.samples, settings.temperature, settings.top_p, settings.top_k, reward_context)


def seed_of_prompt(seed: int, number: int) -> list[int]:
    """Return the seed of a held-out prompt. It is the same during training and in the `eval` command."""
    return [seed, 0, number]


def scores(groups: Sequence[Group]) -> dict[str, float]:
    """Return an evaluation's scores over all prompts, and for each set of `data.mix` under its name."""
    if not has_rewards(groups):
        return {"prompts": len(groups)} | without_rewards(describe_groups(groups))
    return overall_and_by_set(_accuracy, groups) | describe_groups(groups, count_unscored=True)


def _accuracy(groups: Sequence[Group]) -> dict[str, float]:
    """Return the accuracy over all of the prompts, if every one of their data sets has a correctness score."""
    judges = {name: judge for name, judge in correctness.by_data_set(groups).items() if judge}
    if any(group.data_set not in judges for group in groups):
        return {"prompts": len(groups)}
    pass_rates = [judges[group.data_set].pass_rate(group) for group in groups]
    accuracy = fmean(pass_rates)
    samples = len(groups[0].attempts)
    low, high = wilson_interval(accuracy, distinct_prompts(groups))
    return {
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        f"mean@{samples}": accuracy,
        f"pass@{samples}": fmean(rate > 0 for rate in pass_rates),
        "prompts": len(groups),
    }


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson interval. `count` is in prompts, since the samples of one prompt are not independent."""
    centre = share + Z**2 / (2 * count)
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    # At the ends, rounding must not move the bound off 0 or 1.
    low = (centre - spread) / scale if share > 0 else 0.0
    high = (centre + spread) / scale if share < 1 else 1.0
    return low, high
