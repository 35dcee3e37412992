"""This is the RL loop. Every rank runs it."""

import contextlib
from collections.abc import Sequence
from statistics import fmean

from megatron_rl.algorithms.advantages import advantages, with_advantages
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.config import Config
from megatron_rl.monitor.summary import describe_groups, overall_and_by_set
from megatron_rl.records import Group
from megatron_rl.run.opening import AlreadyFinished, open_run
from megatron_rl.run.run import Run
from megatron_rl.run.sources import LiveRollouts, RecordedRollouts
from megatron_rl.training.minibatch import MiniBatch


async def train(config: Config) -> None:
    with contextlib.suppress(AlreadyFinished):
        async with open_run(config, RecordedRollouts if config.rollout.engine == "replay" else LiveRollouts) as run:
            await run.sync()
            await run.evaluate()
            for _ in run.remaining_steps():
                await take_step(run)


async def take_step(run: Run) -> None:
    algorithm, limit = run.config.algorithm, run.config.rollout.max_new_tokens

    def flat(groups: Sequence[Group]) -> dict[str, float]:
        return {"zero_advantage_frac": fmean(not advantages(group, algorithm, limit).any() for group in groups)}

    groups = await (sample_while_training if run.config.streams_groups else sample_then_train)(run)
    await run.sync()
    await run.evaluate()
    await run.finish_step(describe_groups(groups) | run.metrics() | overall_and_by_set(flat, groups), groups)


async def sample_then_train(run: Run) -> list[Group]:
    groups = await run.sample()
    for mini_batch in await prepare(run, groups):
        await run.forward_backward(mini_batch, is_last=True)
        await run.step()
    return groups


async def sample_while_training(run: Run) -> list[Group]:
    """The same update, of which only the last groups' part has to wait for the end of sampling."""
    trained: set[str] = set()

    async def accumulate(groups: list[Group], is_last: bool = False) -> None:
        for mini_batch in await prepare(run, [group for group in groups if group.name not in trained]):
            await run.forward_backward(mini_batch, is_last)
        trained.update(group.name for group in groups)

    await accumulate(groups := await run.sample(meanwhile=accumulate), is_last=True)
    await run.step()
    return groups


async def prepare(run: Run, groups: Sequence[Group]) -> list[MiniBatch]:
    config = run.config
    samples = with_advantages(groups, config.algorithm, config.rollout.max_new_tokens)
    return await run.prepare(samples, PolicyLoss(config.algorithm), config.train.updates_per_step)
