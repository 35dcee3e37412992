"""A trainer's master weights and Adam's moments, to and from a checkpoint."""

import functools
from pathlib import Path

from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.checkpoint.writer import write_checkpoint
from megatron_rl.training.optimizer import STATES
from megatron_rl.training.trainer import Trainer
from model_bridges.errors import UserError


def save(trainer: Trainer, folder: Path, progress: Progress, previous: Path | None) -> None:
    parts = (
        (state, *view)
        for slot in trainer.optimizer.slots
        if slot.shard.primary
        for state in STATES
        for view in slot.views(slot.state[state])
    )
    progress = progress.model_copy(update={"updates": trainer.optimizer.updates})
    write_checkpoint(folder, trainer.model.source, parts, progress, previous, trainer.model.lora)


def restore_optimizer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """For a trainer that was built from this checkpoint, and so has its weights but for any adapters."""
    if (saved := checkpoint.manifest.lora) != trainer.model.lora:
        settings = f"model.lora_rank={saved.rank} model.lora_alpha={saved.alpha}" if saved else "model.lora_rank=0"
        raise UserError(
            f"{checkpoint.folder} was trained with {settings}. Resume with that, or name it as model.path for a run "
            "in another output_dir."
        )
    if saved:
        trainer.optimizer.load_weights(checkpoint.read)
    for state in STATES[1:]:
        trainer.optimizer.load(state, functools.partial(checkpoint.read, state=state))
    trainer.optimizer.updates = checkpoint.progress.updates
