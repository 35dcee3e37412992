"""This is the loop for supervised fine-tuning, on the same `Run` as RL. Every rank runs it."""

import contextlib
import functools
import itertools
import math
from typing import Any, override

from megatron_rl.algorithms.loss import CrossEntropy
from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import Config
from megatron_rl.config.keys import with_values
from megatron_rl.config.without_rl import without_rl
from megatron_rl.data import draw
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.loops.sft_splits import load_sft_splits
from megatron_rl.records import Group
from megatron_rl.rollout.queue import OnEarlyGroups
from megatron_rl.run.batch_source import BatchSource, RolloutBatch, SourceContext, count_steps
from megatron_rl.run.collecting import make_renderer
from megatron_rl.run.opening import open_run
from megatron_rl.run.resuming import AlreadyFinished
from megatron_rl.run.run import OnStep, Run
from model_bridges.errors import UserError
from model_bridges.runtime import distributed

METRICS = ("loss", "grad_norm", "entropy", "mtp_loss", "lr", "skipped_updates", "tokens_computed", "time_train", "mfu")
EVAL_ROWS = 1024
"""How many held-out rows are tokenized at a time."""


async def fine_tune(config: Config, on_step: OnStep | None = None) -> None:
    """Fine-tune until the last step, or resume the run in `output_dir`."""
    with contextlib.suppress(AlreadyFinished):
        async with open_run(without_rl(config), Conversations, command="sft", on_step=on_step) as run:
            await run.evaluate(functools.partial(held_out_loss, run))
            for _ in run.remaining_steps():
                await take_step(run)


async def take_step(run: Run) -> None:
    samples = as_samples(await run.sample())
    for mini_batch in await run.prepare(samples, CrossEntropy(), updates=1):
        await run.forward_backward(mini_batch, is_last=True)
        await run.step()
    await run.evaluate(functools.partial(held_out_loss, run))
    metrics = {name: value for name, value in run.metrics().items() if name in METRICS}
    await run.record_step(metrics | {"tokens": sum(len(sample.trajectory.token_ids) for sample in samples)})


def as_samples(groups: list[Group]) -> list[Sample]:
    return [Sample.of(trajectory, index) for index, group in enumerate(groups) for trajectory in group.trajectories]


class Conversations(BatchSource):
    """The batch source of SFT and DPO. The constructor is collective, and each rank checks a share of the rows.

    `batch_size` replaces `sft.batch_size`.
    """

    def __init__(
        self, context: SourceContext, *, dataset_type: type[SFTDataset] = SFTDataset, batch_size: int | None = None
    ) -> None:
        config = context.config
        if not config.data.train:
            raise UserError("This command needs data.train, and does not read data.mix. Set it to a file or a hub id.")
        with distributed.raise_on_all_ranks():
            renderer = make_renderer(config, context.model)
        self.sets = load_sft_splits(config, renderer, context.model.architecture.max_positions, dataset_type)
        self._batch_size = batch_size or config.sft.batch_size
        self._rows_drawn = context.progress.tasks_drawn
        rows = len(self.sets["train"])
        self._order = draw(rows, self._rows_drawn, config.seed, config.data.shuffle)

        sizes = {"sft.max_tokens": self.sets["train"].longest, "sft.batch_size": self._batch_size}
        plan = context.plan_memory(
            with_values(config, sizes),
            prompt_tokens=0,
            images=renderer.expects_images,
            sft=True,
            conversations_together=len(dataset_type.conversation_names),
        )

        steps_per_epoch = rows / self._batch_size
        super().__init__(
            steps=count_steps(config, steps_per_epoch=steps_per_epoch, default=math.ceil(steps_per_epoch)),
            fingerprints={f"data.{split}": dataset.fingerprint for split, dataset in self.sets.items()},
            description="none",
            has_images=renderer.expects_images,
            plan=plan,
        )

    @override
    async def next_batch(self, step: int, on_early_groups: OnEarlyGroups | None = None) -> RolloutBatch:
        self._rows_drawn += self._batch_size
        rows = (self.sets["train"][index] for index in itertools.islice(self._order, self._batch_size))
        return RolloutBatch([Group(origin, sequences) for origin, sequences in rows])

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"tasks_drawn": self._rows_drawn}


async def held_out_loss(run: Run) -> dict[str, float] | None:
    """Return the mean cross-entropy of the held-out replies' tokens. This is collective."""
    assert isinstance(run.source, Conversations)
    held_out = run.source.sets.get("eval")
    if held_out is None:
        return None
    rows = range(len(held_out))[: run.config.eval.max_prompts]
    local_loss = 0.0
    tokens = 0
    for batch in itertools.batched(rows, EVAL_ROWS):
        samples = [Sample.of(sequence, row) for row in batch for sequence in held_out[row][1]]
        logprobs = run.trainer.logprobs(run.trainer.prepare(samples))
        local_loss -= sum(float(of_micro_batch.sum()) for of_micro_batch in logprobs)
        tokens += sum(sample.trajectory.sampled_tokens for sample in samples)
    # Each tensor- and context-parallel rank of a last stage holds the same log-probs.
    layout = run.trainer.model.layout
    loss = distributed.all_sum(local_loss) / (layout.tp * layout.cp)
    return {"loss": loss / tokens, "conversations": len(rows)}
