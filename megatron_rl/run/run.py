"""Set a run up, from the start or from its newest checkpoint, and keep its records."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.checkpoint import state
from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.checkpoint.state import Saver
from megatron_rl.config import Config
from megatron_rl.monitor import Monitor
from megatron_rl.records import Group
from megatron_rl.rollout.replay import write_rollouts
from megatron_rl.rollout.sources import Experience
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.starting import checked_layout, starting_model
from megatron_rl.run.watchdog import Watchdog
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils import preemption
from megatron_rl.utils.progress import phase
from model_bridges.errors import RunError, UserError
from model_bridges.hf.checkpoint import HFCheckpoint, HFModelSpec
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


@dataclass
class Run:
    config: Config
    folder: RunFolder
    trainer: Trainer
    experience: Experience
    monitor: Monitor | None
    done: int
    last_checkpoint: Path | None
    saver: Saver
    stopping: bool = False

    def remaining_steps(self) -> Iterator[int]:
        while self.done < self.experience.steps and not self.stopping:
            yield self.done + 1

    def evaluates_after(self, step: int) -> bool:
        settings = self.config.eval
        return self._is_due(step, settings.every) if step else settings.before_training

    def record_evaluation(self, step: int, metrics: Mapping[str, float] | None) -> None:
        if self.monitor and metrics:
            self.monitor.log_eval(step, metrics)

    async def finish_step(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float | None]) -> None:
        # In a thread: where sampling runs ahead, tools are under way, and their time limits would pass meanwhile.
        await distributed.in_thread(self._finish_step, step, groups, metrics)

    def _finish_step(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float | None]) -> None:
        if self.monitor:
            self.monitor.log_step(step, metrics, groups)
            every = self.config.logging.rollouts_every
            if groups and every and step % every == 0 and self.config.rollout.engine != "replay":
                write_rollouts(self.folder.path / "rollouts" / f"step_{step}.jsonl", step, groups)
        self.stopping = any(distributed.gather(preemption.is_asked()))
        self.saver.check()
        if self.stopping or self._is_due(step, self.config.checkpoint.every):
            self._save(step)
        self.done = step

    def _save(self, step: int) -> None:
        progress = Progress(step=step, tasks_drawn=self.experience.tasks_drawn, model_path=self.config.model.path)
        folder, previous = self.folder.checkpoint(step), self.last_checkpoint
        goes_on = step < self.experience.steps and not self.stopping
        self.saver.save(folder, progress, previous, background=goes_on and self.config.checkpoint.background)
        self.last_checkpoint = folder

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.experience.steps or (every > 0 and step % every == 0)


@contextlib.asynccontextmanager
async def open_run(
    config: Config, make_experience: Callable[[Config, HFCheckpoint, Layout, int], Experience], command: str = "train"
) -> AsyncIterator[Run]:
    """Everything that a user can get wrong is checked before a model loads. The engine starts while ours does."""
    with phase("Waiting for the other ranks", announce=False):
        distributed.join()
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.parallel.timeout))
        folder = stack.enter_context(RunFolder(config))
        checkpoint = folder.newest_checkpoint()
        folder.claim(command, resumes=checkpoint is not None)
        progress = checkpoint.progress if checkpoint else Progress()
        source = _resumed_model(config, checkpoint) if checkpoint else starting_model(config)
        reference = starting_model(config) if config.algorithm.kl_coef else None
        with phase("Reading the data"), distributed.sharing_errors():
            layout = checked_layout(config, source.architecture, distributed.size())
            experience = make_experience(config, source, layout, progress.tasks_drawn)
        folder.record_config()
        experience.start(stack)
        if experience.starts_first:
            await experience.started()
            await experience.sleep()
        with phase("Loading the weights"), distributed.sharing_errors():
            trainer = Trainer(config, layout, source, reference)
            if checkpoint:
                state.restore_optimizer(trainer, checkpoint)
        logger.info(
            "Training on %d %s rank(s) in %s with %s. Kernels: %s. Engine: %s.",
            *(distributed.size(), distributed.device().type, config.model.dtype, layout.describe()),
            *(trainer.describe_kernels(), experience.description),
        )
        trainer.warm_up()
        if not experience.starts_first:
            await experience.started()
        monitor = (
            stack.enter_context(Monitor(config, experience.steps, progress.step)) if distributed.rank() == 0 else None
        )
        last = checkpoint.folder if checkpoint else None
        run = Run(config, folder, trainer, experience, monitor, progress.step, last, Saver(trainer, folder.prune))
        for stage in trainer.model.stages:
            stage.register_forward_pre_hook(watchdog.count_pass)
        with watchdog.expecting_progress():
            try:
                yield run
            except (UserError, RunError):
                # A checkpoint that is being written is what the next run resumes from.
                run.saver.wait()
                raise
        if run.done < experience.steps:
            logger.info("Stopped after step %d, as a signal asked. The same command resumes the run.", run.done)
            if distributed.rank() == 0:
                preemption.ask_for_requeue()
            return
        folder.export(run.done)
    logger.info("Trained to step %d. The model is in %s.", run.done, folder.path / "hf")


def _resumed_model(config: Config, checkpoint: Checkpoint) -> HFCheckpoint:
    source, began_with = checkpoint.model(), checkpoint.progress.model_path
    if began_with != config.model.path:
        named = Path(config.model.path)
        if (named / "config.json").exists() and HFModelSpec.read(named).architecture != source.architecture:
            raise UserError(f"{config.output_dir} holds a run of another model, {began_with}. Name another output_dir.")
        logger.warning("This run began with %s. It goes on from its checkpoint, not from %s.", began_with, named)
    logger.info("Resuming from %s.", checkpoint.folder)
    return source
