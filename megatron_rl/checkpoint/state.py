"""Save a trainer's master weights and Adam's moments to a checkpoint, and restore them."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch
from torch import Tensor

from megatron_rl.checkpoint.manifest import CRITIC, Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.checkpoint.writer import Shard, write_checkpoint
from megatron_rl.training.optim.groups import POLICY
from megatron_rl.training.optim.optimizer import STATES
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils.progress import phase
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges import slices
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import CHUNK
from model_bridges.runtime import distributed, io_threads
from model_bridges.slices import TensorSlice

JOIN_SECONDS = 30
"""How long a rank that has failed waits for the others to join it in a last save."""
_MAX_HOST_MEMORY_SHARE = 0.7
"""The share of a machine's free memory that the copies for a background save may take."""

logger = logging.getLogger(__name__)


class Saver:
    """Writes a trainer's checkpoints, one at a time. The constructor and the methods are collective.

    `after_save` runs once a checkpoint is complete, on the thread that wrote it. A `critic`'s trainer is saved as a
    checkpoint inside the policy's, so that both appear together.
    """

    def __init__(
        self, trainer: Trainer, after_save: Callable[[], None] = lambda: None, critic: Trainer | None = None
    ) -> None:
        self._trainer = trainer
        self._critic = critic
        self._after_save = after_save
        self.channel = distributed.new_channel()
        """A separate process group, so that a background save's collectives do not mix with those of training."""
        self._background_save: Future[None] | None = None
        self._warn_once = WarnOnce(logger)

    def save(self, folder: Path, progress: Progress, previous: Path | None, background: bool = False) -> None:
        """Write a checkpoint to `folder`, once any earlier one is complete.

        `previous` is the run's last checkpoint, whose untrained files are linked instead of written again. With
        `background`, this returns after a copy to host memory, and a thread writes the files.
        """
        self.wait()
        progress = progress.with_updates(self._trainer.optimizer.updates_by_group)
        shards = self._local_shards(self._trainer)
        critic_shards = self._local_shards(self._critic) if self._critic else []
        critic_progress = progress.with_updates(self._critic.optimizer.updates_by_group if self._critic else {})
        if self._has_outdated_source(previous):
            previous = None

        in_background = background and self._copy_fits_in_host_memory(shards + critic_shards)
        if in_background:
            with phase("Copying the optimizer for a checkpoint", announce=False):
                shards = _copy_to_host(shards)
                critic_shards = _copy_to_host(critic_shards)
        write_critic = functools.partial(self._write_critic, critic_shards, critic_progress, previous)
        write = functools.partial(self._write, folder, shards, progress, previous, write_critic)
        if in_background:
            self._background_save = distributed.start_thread(write, self.channel)
        else:
            write()

    def check(self) -> None:
        """Raise the error of a background save that has failed, without waiting for one that is still running."""
        if self._background_save is None:
            return
        is_done_everywhere = distributed.all_ranks(self._background_save.done())
        if is_done_everywhere:
            self.wait()

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its error."""
        save = self._background_save
        self._background_save = None
        if save is not None:
            save.result()

    def close(self) -> None:
        """Free the saver's process group, unless a thread is still writing through it."""
        if self._background_save is None or self._background_save.done():
            distributed.close_channel(self.channel)
            del self.channel

    def all_ranks_can_save(self) -> bool:
        """Return whether all ranks call this in time. After a failure, that says whether a last save is possible."""
        self.wait()
        return distributed.barrier_with_timeout(self.channel, JOIN_SECONDS)

    def _local_shards(self, trainer: Trainer) -> list[Shard]:
        """Return views of what this rank writes. Of a parameter that several ranks hold, only one writes it."""
        shards = []
        for slot in trainer.optimizer.slots:
            if not slot.shard.primary:
                continue
            for state in STATES:
                for name, region, values in slot.views(slot.state[state]):
                    shards.append(Shard(state, name, region, values))
        return shards

    def _has_outdated_source(self, previous: Path | None) -> bool:
        """Return whether the untrained tensors in `previous` are not those that this run holds.

        That happens when a run resumes from a checkpoint that trained a head, such as the MTP layer, and freezes it.
        The checkpoint's untrained tensors have the head as it was before any training.
        """
        model = self._trainer.model
        resumed = model.source.origin
        if not isinstance(resumed, Checkpoint) or resumed.folder != previous:
            return False
        return not resumed.manifest.trained_names.issubset(model.trained_shapes)

    def _copy_fits_in_host_memory(self, shards: list[Shard]) -> bool:
        """Return whether every machine has room for its ranks' copies, and warn once if not. This is collective."""
        machine_bytes = sum(shard.values.nbytes for shard in shards) * distributed.local_size()
        fits_here = machine_bytes < _MAX_HOST_MEMORY_SHARE * distributed.free_host_bytes()
        fits_everywhere = distributed.all_ranks(fits_here)
        if not fits_everywhere:
            self._warn_once("Host memory cannot hold a copy of the optimizer, so training waits for each checkpoint.")
        return fits_everywhere

    def _write(
        self,
        folder: Path,
        shards: list[Shard],
        progress: Progress,
        previous: Path | None,
        add_files: Callable[[Path], None],
    ) -> None:
        model = self._trainer.model
        with phase(f"Saving step {progress.step}"):
            write_checkpoint(folder, model.source, shards, progress, previous, model.spec.lora, add_files)
            self._after_save()

    def _write_critic(self, shards: list[Shard], progress: Progress, previous: Path | None, folder: Path) -> None:
        """Write the critic's checkpoint, if there is a critic. `folder` and `previous` are the policy's."""
        if self._critic:
            model = self._critic.model
            its_previous = previous / CRITIC if previous else None
            write_checkpoint(folder / CRITIC, model.source, shards, progress, its_previous, model.spec.lora)


def restore_optimizer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Load Adam's state and any adapters into a trainer that was built from this checkpoint's other weights."""
    _check_trains_same_parameters(trainer, checkpoint)
    optimizer = trainer.optimizer

    def read_trained_weights(name: str, region: TensorSlice) -> Tensor:
        # With LoRA, a head or the vision encoder is trained in full, and was loaded with the model's other weights.
        if name in trainer.model.source.shapes:
            return trainer.model.read_initial(name, region)
        return checkpoint.read(name, region)

    if checkpoint.manifest.lora:
        optimizer.load_weights(read_trained_weights)

    # A head whose training starts with this resume has no moments and no updates yet.
    still_trained = checkpoint.manifest.trained_names & trainer.model.trained_shapes.keys()
    resumed_groups = {POLICY, *map(optimizer.group_of, still_trained)}
    _, *moments = STATES
    for state in moments:
        read = functools.partial(checkpoint.read, state=state)
        optimizer.load(state, read, wanted=lambda slot: slot.group in resumed_groups)
    for group in resumed_groups:
        optimizer.updates_by_group[group] = checkpoint.progress.updates_of(group)
    for head in trainer.heads:
        head.load_state_dict(checkpoint.progress.head_states.get(head.name, {}))


def _check_trains_same_parameters(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Raise a `UserError` if the checkpoint has optimizer state for other parameters than the trainer trains."""
    saved_lora = checkpoint.manifest.lora
    trained_vision = checkpoint.has_trained_encoder()
    if saved_lora != trainer.model.spec.lora:
        settings = "model.lora_rank=0"
        if saved_lora:
            settings = f"model.lora_rank={saved_lora.rank} model.lora_alpha={saved_lora.alpha}"
            targets = f"[{','.join(saved_lora.targets)}]" if saved_lora.targets else "null"
            settings += f" model.lora_targets={targets}"
    elif trained_vision != trainer.config.model.train_vision:
        settings = f"model.train_vision={str(trained_vision).lower()}"
    else:
        return
    raise UserError(
        f"{checkpoint.folder} was trained with {settings}. Resume with that, or name it as model.path for a run in "
        "another output_dir."
    )


def _copy_to_host(shards: list[Shard]) -> list[Shard]:
    """Return copies of the shards in new host memory. Most of the time goes to page faults, so threads divide it."""
    copies = [shard._replace(values=torch.empty(shard.values.shape)) for shard in shards]
    chunks = []
    for shard, copy in zip(shards, copies, strict=True):
        for region in slices.cut(shard.region, CHUNK):
            index = slices.within(region, shard.region)
            chunks.append((shard.values[index], copy.values[index]))

    def copy_chunk(chunk: tuple[Tensor, Tensor]) -> None:
        values, target = chunk
        if not values.is_cpu:
            # A GPU copies quickly only to pinned memory.
            values = io_threads.empty(values.shape, values.dtype).copy_(values)
        target.copy_(values)

    io_threads.run_each(copy_chunk, chunks)
    return copies
