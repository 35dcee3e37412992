"""This is the RL loop. Every rank runs it."""

from statistics import fmean

from megatron_rl.algorithms.advantages import advantages, with_advantages
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.config import Config
from megatron_rl.monitor.summary import describe_groups
from megatron_rl.run.opening import open_run
from megatron_rl.run.run import Run
from megatron_rl.run.sources import LiveRollouts, RecordedRollouts


async def train(config: Config) -> None:
    async with open_run(config, RecordedRollouts if config.rollout.engine == "replay" else LiveRollouts) as run:
        await run.sync()
        await run.evaluate()
        for _ in run.remaining_steps():
            await take_step(run)


async def take_step(run: Run) -> None:
    algorithm, limit = run.config.algorithm, run.config.rollout.max_new_tokens
    groups = await run.sample()
    samples = with_advantages(groups, algorithm, limit)
    for mini_batch in await run.prepare(samples, PolicyLoss(algorithm), run.config.train.updates_per_step):
        await run.forward_backward(mini_batch)
        await run.step()
    await run.sync()
    await run.evaluate()
    flat = fmean(not advantages(group, algorithm, limit).any() for group in groups)
    await run.finish_step(describe_groups(groups) | run.metrics() | {"zero_advantage_frac": flat}, groups)
