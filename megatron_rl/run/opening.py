"""This module sets a run up, from the start or from its newest checkpoint, and exports its model at the end."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from megatron_rl.checkpoint import state
from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.checkpoint.state import Saver
from megatron_rl.config import Config
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.monitor import Monitor
from megatron_rl.run import record
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.run import Run
from megatron_rl.run.sources import BatchSource, LiveRollouts
from megatron_rl.run.starting import checked_layout, fetch_data, starting_model
from megatron_rl.run.watchdog import Watchdog
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils import preemption, restarts
from megatron_rl.utils.progress import phase
from model_bridges.errors import RunError, UserError
from model_bridges.hf.checkpoint import HFCheckpoint, HFModelSpec
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class AlreadyFinished(Exception):
    """The run has all its steps and its exported model. That has been said, and no file has changed."""


@contextlib.asynccontextmanager
async def open_run(
    config: Config, make_source: Callable[[Config, HFCheckpoint, Layout, int], BatchSource], command: str = "train"
) -> AsyncIterator[Run]:
    """Everything that a user can get wrong is checked before a model loads. The engine starts while ours does."""
    with phase("Waiting for the other ranks", announce=False):
        distributed.join()
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.parallel.timeout))
        folder = stack.enter_context(RunFolder(config))
        checkpoint = folder.newest_checkpoint()
        folder.claim(command, resumes=checkpoint is not None)
        progress = checkpoint.progress if checkpoint else Progress(model_path=config.model.path)
        model = _resumed_model(config, checkpoint) if checkpoint else starting_model(config)
        if config.train.mtp_weight:
            model.use_mtp("train.mtp_weight is set")
        reference = starting_model(config) if config.algorithm.kl_coef else None
        with phase("Reading the data"), distributed.sharing_errors():
            fetch_data(config, ("train", "eval") if config.rollout.engine != "replay" or command == "sft" else ())
            layout = checked_layout(config, model.architecture, distributed.size())
            source = make_source(config, model, layout, progress.tasks_drawn)
        fingerprints = source.fingerprints | (
            {record.REFERENCE: record.weights_fingerprint(reference)} if reference else {}
        )
        if checkpoint:
            _check_resume(config, folder, checkpoint, source.steps, fingerprints)
        else:
            folder.record_config()
        progress = progress.model_copy(update={"fingerprints": progress.fingerprints | fingerprints})
        router, starts_first = None, False
        if isinstance(source, LiveRollouts):
            router, starts_first = stack.enter_context(source.start_engines()), source.starts_first
        if router and starts_first:
            await router.started()
            await router.sleep()
        with phase("Loading the weights"), distributed.sharing_errors():
            trainer = Trainer(TrainerSettings.of(config), layout, model, reference)
            if checkpoint:
                state.restore_optimizer(trainer, checkpoint)
        logger.info(
            "Training on %d %s rank(s) in %s with %s. Kernels: %s. Engine: %s.",
            *(distributed.size(), distributed.device().type, config.model.dtype, layout.describe()),
            *(trainer.describe_kernels(), source.description),
        )
        trainer.warm_up()
        if router and not starts_first:
            await router.started()
        monitor = stack.enter_context(Monitor(config, source.steps, progress.step)) if distributed.rank() == 0 else None
        last = checkpoint.folder if checkpoint else None
        run = Run(config, folder, trainer, source, router, monitor, Saver(trainer, folder.prune), last, progress)
        for stage in trainer.model.stages:
            stage.register_forward_pre_hook(watchdog.count_pass)
        restarts.note("started")
        is_cut_short = False
        try:
            with watchdog.expecting_progress():
                yield run
        except preemption.Stopped:
            run.rescue()
            is_cut_short = True
        except (UserError, RunError) as error:
            raise type(error)(f"{error}{run.rescue()}") from None
        except Exception as error:
            if distributed.size() == 1:  # Other ranks would not have met it.
                error.add_note(run.rescue().strip())
            raise
        if is_cut_short or run.done < source.steps:
            logger.info("Stopped after step %d, as a signal asked. The same command resumes the run.", run.done)
            if distributed.rank() == 0:
                preemption.ask_for_requeue()
            return
        folder.export(run.done)
    logger.info("Trained to step %d. The model is in %s.", run.done, folder.path / "hf")


def _resumed_model(config: Config, checkpoint: Checkpoint) -> HFCheckpoint:
    model, began_with = checkpoint.model(), checkpoint.progress.model_path
    if began_with != config.model.path:
        named = Path(config.model.path)
        if (named / "config.json").exists() and HFModelSpec.read(named).architecture != model.architecture:
            raise UserError(f"{config.output_dir} holds a run of another model, {began_with}. Name another output_dir.")
        logger.warning("This run began with %s. It goes on from its checkpoint, not from %s.", began_with, named)
    return model


def _check_resume(
    config: Config, folder: RunFolder, checkpoint: Checkpoint, steps: int, fingerprints: dict[str, str]
) -> None:
    progress = checkpoint.progress
    changes = record.changes(config, progress, fingerprints) if distributed.rank() == 0 else ""
    if progress.step >= steps and folder.is_exported(progress.step):
        logger.info(
            "This run was already finished at step %d, so nothing is trained or changed. Its model is in %s. To train "
            "on, raise train.steps; to start again, name another output_dir.",
            *(progress.step, folder.path / "hf"),
        )
        if changes:
            logger.warning("These settings differ from the run's, and have had no effect:%s", changes)
        raise AlreadyFinished
    if record.REFERENCE in fingerprints:
        record.check_reference(config, progress, fingerprints[record.REFERENCE])
    logger.info("Resuming from %s.", checkpoint.folder)
    if changes:
        logger.warning("The run goes on with a changed config:%s", changes)
