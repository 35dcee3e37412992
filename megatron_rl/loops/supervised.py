"""This is the loop of `sft`, `dpo` and `reward-model`, on the same `Run` as RL. Every rank runs it."""

import contextlib
import functools
import itertools
import math
from collections import Counter
from typing import Any, override

from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.data.curriculum import Curriculum, StreamPosition
from megatron_rl.loops.objectives import Objective, PairObjective, make_objective
from megatron_rl.loops.sft_splits import load_sft_splits
from megatron_rl.records import Group
from megatron_rl.rollout.queue import OnEarlyGroups
from megatron_rl.run.batch_source import BatchSource, RolloutBatch, SourceContext, count_steps, data_key
from megatron_rl.run.collecting import make_renderer
from megatron_rl.run.command_configs import for_command
from megatron_rl.run.defaults import Command
from megatron_rl.run.opening import open_run
from megatron_rl.run.resuming import AlreadyFinished
from megatron_rl.run.run import OnStep, Run
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

METRICS = ("loss", "grad_norm", "lr", "skipped_updates", "tokens_computed", "time_train", "mfu")
"""The metrics of a `Run` that are logged under every objective."""
EVAL_ROWS = 1024
"""How many held-out rows are tokenized at a time."""


async def train(config: Config, command: Command, on_step: OnStep | None = None) -> None:
    """Train until the last step, or resume the run in `output_dir`. This is collective."""
    distributed.join()
    with distributed.raise_on_all_ranks():
        config = for_command(config, command)
        objective = make_objective(config, command)
    make_source = functools.partial(Conversations, objective=objective)
    with contextlib.suppress(AlreadyFinished):
        async with open_run(config, make_source, command=command, on_step=on_step) as run:
            await run.evaluate(functools.partial(held_out_scores, run, objective))
            for _ in run.remaining_steps():
                await take_step(run, objective)


async def take_step(run: Run, objective: Objective) -> None:
    """Make one update, evaluate if that is due, and record the step. This is collective."""
    samples = objective.samples([group.trajectories for group in await run.sample()])
    for mini_batch in await run.prepare(samples, objective.loss, updates=1):
        await run.forward_backward(mini_batch, is_last=True)
        await run.step()
    await run.evaluate(functools.partial(held_out_scores, run, objective))
    logged = (*METRICS, *objective.metrics, *(f"{head.name}_loss" for head in run.trainer.heads))
    metrics = {name: value for name, value in run.metrics().items() if name in logged}
    await run.record_step(metrics | {"tokens": sum(sample.trajectory.tokens for sample in samples)})


class Conversations(BatchSource):
    """The batch source that reads an objective's rows. The constructor is collective, and each rank checks a share."""

    def __init__(self, context: SourceContext, objective: Objective) -> None:
        config = context.config
        if not config.data.train and not any(entry.train for entry in config.data.mix.values()):
            raise UserError("There is nothing to train on. Set data.train, or `train` in a set of data.mix.")
        with distributed.raise_on_all_ranks():
            renderer = make_renderer(config, context.model)
        self.sets = load_sft_splits(config, renderer, context.model.architecture.max_positions, objective.dataset_type)
        self._batch_size = objective.batch_size
        sizes = {name: len(dataset) for name, dataset in self.sets["train"].items()}
        position = StreamPosition(context.progress.tasks_drawn, context.progress.rows_drawn)
        self._curriculum = Curriculum(sizes, config.data, config.seed, position)

        longest = max(dataset.longest for dataset in self.sets["train"].values())
        plan = context.plan_memory(
            with_values(config, {"sft.max_tokens": longest}),
            prompt_tokens=0,
            images=renderer.expects_images,
            sft=True,
            pairs=isinstance(objective, PairObjective),
        )

        steps_per_epoch = sum(sizes.values()) / self._batch_size
        super().__init__(
            steps=count_steps(config, steps_per_epoch=steps_per_epoch, default=math.ceil(steps_per_epoch)),
            fingerprints={
                data_key(name, split): dataset.fingerprint
                for split, datasets in self.sets.items()
                for name, dataset in datasets.items()
            },
            description="none",
            has_images=renderer.expects_images,
            plan=plan,
        )

    @override
    async def next_batch(self, step: int, on_early_groups: OnEarlyGroups | None = None) -> RolloutBatch:
        draws = [self._curriculum.draw(step) for _ in range(self._batch_size)]
        return RolloutBatch([Group(*self.sets["train"][name][row]) for name, row in draws])

    @override
    def state_dict(self) -> dict[str, Any]:
        position = self._curriculum.position
        return {"tasks_drawn": position.draws, "rows_drawn": position.rows}


async def held_out_scores(run: Run, objective: Objective) -> dict[str, float]:
    """Return the scores of all held-out rows, and of each set of `data.mix` under its name. This is collective."""
    assert isinstance(run.source, Conversations)
    all_sums = Counter[str]()
    set_scores: dict[str, float] = {}
    for name, dataset in run.source.sets["eval"].items():
        rows = range(len(dataset))[: run.config.eval.max_prompts]
        sums = Counter(rows=len(rows))
        for batch in itertools.batched(rows, EVAL_ROWS):
            samples = objective.samples([dataset[row][1] for row in batch])
            forward_passes = functools.partial(objective.held_out_sums, run.trainer, samples)
            local_sums = run.trainer.limits.repeat_until_it_fits(forward_passes, has_backward=False)
            for rank_sums in distributed.gather(local_sums):
                sums.update(rank_sums)
        all_sums.update(sums)
        if name:
            set_scores |= {f"{name}/{key}": value for key, value in objective.scores(sums).items()}
    return objective.scores(all_sums) | set_scores if all_sums else {}
