"""This is the RL loop. Every rank runs it."""

import contextlib
import logging

from megatron_rl.config import Config
from megatron_rl.records import Group
from megatron_rl.run.idle_steps import IdleSteps
from megatron_rl.run.opening import open_run
from megatron_rl.run.resuming import AlreadyFinished
from megatron_rl.run.run import OnStep, Run
from model_bridges.errors import UserError

logger = logging.getLogger(__name__)


async def train(config: Config, on_step: OnStep | None = None) -> None:
    """Train with RL until the last step, or resume the run in `output_dir`."""
    with contextlib.suppress(AlreadyFinished):
        async with open_run(config, on_step=on_step) as run:
            await run.sync()
            await run.evaluate()
            idle = IdleSteps(run.config)
            for _ in run.remaining_steps():
                await take_step(run, idle)
                if idle.is_stuck:
                    cause = idle.explain(run.cause_of_idle_steps())
                    raise UserError(
                        f"The last {idle.count} steps taught the model nothing, so the run stops. {cause}\n"
                        "To go on regardless, set train.max_idle_steps=0."
                    )
            _report_idle_end(idle)


async def take_step(run: Run, idle: IdleSteps | None = None) -> None:
    """Sample, update the weights, sync them to the engines, evaluate and record the step."""
    if run.config.streams_groups:
        await sample_while_training(run)
    else:
        await sample_then_train(run)
    if idle:
        run.check_for_idle_step(idle)
    await run.sync()
    await run.evaluate()
    await run.finish_step()


async def sample_then_train(run: Run) -> None:
    groups = await run.sample(whole=False)
    samples = run.advantages(groups, values=await run.values(groups))
    for mini_batch in await run.prepare(samples):
        await run.forward_backward(mini_batch, is_last=True)
        await run.step()
    await run.update_critic(samples)


async def sample_while_training(run: Run) -> None:
    """Make the same update as `sample_then_train`, but take each group's gradients as soon as it is finished."""
    trained: set[str] = set()

    async def accumulate(groups: list[Group], is_last: bool = False) -> None:
        new_groups = [group for group in groups if group.name not in trained]
        for mini_batch in await run.prepare(run.advantages(new_groups)):
            await run.forward_backward(mini_batch, is_last)
        trained.update(group.name for group in groups)

    groups = await run.sample(on_early_groups=accumulate, whole=False)
    await accumulate(groups, is_last=True)
    await run.step()


def _report_idle_end(idle: IdleSteps) -> None:
    if idle.is_solved:
        logger.info(
            "Every response in the last %d steps was right, so the run has finished. To learn more, use harder data.",
            idle.count,
        )
    elif idle.never_learned:
        logger.warning("None of these %d step(s) taught the model anything. %s", idle.count, idle.explain())
