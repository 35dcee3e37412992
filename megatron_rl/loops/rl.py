"""The RL loop. Every rank runs it."""

import functools
import time
from statistics import fmean

from megatron_rl.algorithms.advantages import advantages, with_advantages
from megatron_rl.config import Config
from megatron_rl.monitor.summary import describe_groups
from megatron_rl.rollout.sources import Recorded, Sampled
from megatron_rl.run.run import Run, open_run
from megatron_rl.training import policy
from megatron_rl.training.optimizer import learning_rate
from megatron_rl.utils.progress import phase
from model_bridges.runtime import distributed


async def train(config: Config) -> None:
    async with open_run(config, Recorded if config.rollout.engine == "replay" else Sampled) as run:
        await sync(run, run.done)
        if run.done == 0 and run.evaluates_after(0):
            run.record_evaluation(0, await run.experience.evaluate())
        for taken, step in enumerate(run.remaining_steps()):
            await take_step(run, step, is_first=not taken)


async def take_step(run: Run, step: int, is_first: bool = False) -> None:
    config, experience = run.config, run.experience
    algorithm, limit = config.algorithm, config.rollout.max_new_tokens

    start = time.perf_counter()
    with phase(f"Step {step}: sampling", announce=is_first):
        groups = await experience.collect(step)
    with phase(f"Step {step}: ending the rollout", announce=False):
        fresh = await experience.probe()
        await experience.sleep()
    time_rollout = time.perf_counter() - start

    lr = learning_rate(config.optimizer, step, experience.steps)
    samples = with_advantages(groups, algorithm, limit)
    update = functools.partial(policy.update, run.trainer, samples, lr, fresh, step - 1)
    with phase(f"Step {step}: updating", announce=is_first):
        # In a thread, so that the episodes of later steps go on.
        metrics = await distributed.in_thread(update) if config.rollout.max_staleness else update()
    time_sync = await sync(run, step)

    if run.evaluates_after(step):
        run.record_evaluation(step, await experience.evaluate())
    flat = fmean(not advantages(group, algorithm, limit).any() for group in groups)
    metrics |= {"zero_advantage_frac": flat, "time_rollout": time_rollout, "time_sync": time_sync}
    await run.finish_step(step, groups, {**describe_groups(groups), **experience.metrics, **metrics})


async def sync(run: Run, step: int) -> float:
    """Give the engines the trainer's weights. Returns the seconds that it took."""
    start = time.perf_counter()
    if run.experience.needs_memory:
        run.trainer.optimizer.release_gradients()
    with phase("Syncing the weights", announce=False):
        await run.experience.load_weights(run.trainer.weights, version=step)
    return time.perf_counter() - start
