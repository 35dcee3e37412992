"""Supervised fine-tuning, on the trainer and the run folder that RL uses. Every rank runs it."""

import itertools

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import AlgorithmConfig, Config
from megatron_rl.data import draw
from megatron_rl.data.sources import Split
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.records import Group, Sample
from megatron_rl.rollout.sources import WithoutEngine, count_steps
from megatron_rl.run.run import Run, open_run
from megatron_rl.training import policy
from megatron_rl.training.optimizer import learning_rate
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

METRICS = ("loss", "grad_norm", "entropy", "lr", "skipped_updates", "tokens_computed", "time_train", "mfu")
EVAL_ROWS = 1024
"""Tokenised at a time."""


async def fine_tune(config: Config) -> None:
    async with open_run(as_supervised(config), Supervised, "sft") as run:
        if run.done == 0 and run.evaluates_after(0):
            run.record_evaluation(0, held_out_loss(run))
        for step in run.remaining_steps():
            groups = await run.experience.collect(step)
            lr = learning_rate(config.optimizer, step, run.experience.steps)
            with phase(f"Step {step}: updating", announce=False):
                metrics = policy.update(run.trainer, as_samples(groups), lr)
            if run.evaluates_after(step):
                run.record_evaluation(step, held_out_loss(run))
            tokens = sum(len(group.trajectories[0].token_ids) for group in groups)
            await run.finish_step(step, [], {name: metrics[name] for name in METRICS} | {"tokens": tokens})


def as_supervised(config: Config) -> Config:
    """CISPO's loss is `-ratio * advantage * logprob`. In a step's only update the ratio is 1, so with an advantage
    of 1 it is the cross-entropy. RL's settings are replaced, so that one file can serve both commands."""
    return config.model_copy(
        update={
            "algorithm": AlgorithmConfig(loss="cispo"),
            "rollout": config.rollout.model_copy(update={"temperature": 1.0, "max_staleness": 0}),
            "train": config.train.model_copy(update={"updates_per_step": 1}),
        }
    )


def as_samples(groups: list[Group]) -> list[Sample]:
    return [Sample(group.trajectories[0], 1.0, index) for index, group in enumerate(groups)]


class Supervised(WithoutEngine):
    description = "none"

    def __init__(self, config: Config, source: HFCheckpoint, layout: Layout, tasks_drawn: int) -> None:
        if config.data.train is None:
            raise UserError("sft needs data.train, and does not read data.mix. Set it to a file or a hub id.")
        self._config, self.tasks_drawn, model = config, tasks_drawn, source.architecture
        renderer = Renderer(source.folder, config, model.vocab, source.use_images)
        splits: list[Split] = ["train"] if config.data.eval is None else ["train", "eval"]
        self.sets = {split: SFTDataset(config, split, renderer, model.max_positions) for split in splits}
        self.steps = 0

    def start(self, stack: object) -> None:
        for dataset in self.sets.values():
            dataset.agree()
        config, size = self._config, len(self.sets["train"])
        self.steps = count_steps(config, size / config.sft.batch_size, -(-size // config.sft.batch_size))
        self._order = draw(size, self.tasks_drawn, config.seed, config.data.shuffle)

    async def collect(self, step: int) -> list[Group]:
        self.tasks_drawn += self._config.sft.batch_size
        rows = (self.sets["train"][index] for index in itertools.islice(self._order, self._config.sft.batch_size))
        return [Group(origin, [trajectory]) for origin, trajectory in rows]


def held_out_loss(run: Run) -> dict[str, float] | None:
    """The mean cross-entropy of the reply tokens of `data.eval`."""
    assert isinstance(run.experience, Supervised)
    if (held_out := run.experience.sets.get("eval")) is None:
        return None
    rows, total, tokens = range(len(held_out))[: run.config.eval.max_prompts], 0.0, 0
    for batch in itertools.batched(rows, EVAL_ROWS):
        samples = [Sample(held_out[row][1], 1.0, row) for row in batch]
        total -= sum(float(logprobs.sum()) for logprobs in run.trainer.logprobs(run.trainer.prepare(samples)))
        tokens += sum(sample.trajectory.sampled_tokens for sample in samples)
    # Each tensor- and context-parallel rank of a last stage holds the same log-probs.
    layout = run.trainer.model.layout
    return {"loss": sum(distributed.gather(total)) / (layout.tp * layout.cp) / tokens, "conversations": len(rows)}
