"""This module checks that a run may start or resume in its folder, and makes the record that its checkpoints carry."""

import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from megatron_rl.checkpoint import card
from megatron_rl.checkpoint.manifest import STARTING_MODEL, Progress
from megatron_rl.checkpoint.reader import Checkpoint, open_model
from megatron_rl.config import Config
from megatron_rl.planning import disk
from megatron_rl.planning.costs import GIB
from megatron_rl.planning.planner import critic_architecture
from megatron_rl.run import record, retention, tiny
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.starting import read_architecture
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


class AlreadyFinished(UserError):
    """The run has all its steps and its exported model. That has been said, and no file has changed."""


def resumed_model(config: Config, checkpoint: Checkpoint) -> HFCheckpoint:
    """Return the checkpoint's model, unless `model.path` now names one of another architecture. This is collective."""
    model = checkpoint.model()
    if checkpoint.progress.model_path != config.model.path:
        named = distributed.from_node_leader(lambda: read_architecture(config.model.path))
        if named != model.architecture:
            raise _another_model(config, checkpoint.progress)
    return model


def starting_progress(
    config: Config,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    model: HFCheckpoint,
    *,
    command: str,
    steps: int,
    fingerprints: Mapping[str, str],
    other_models: Mapping[str, Architecture],
) -> Progress:
    """Make the last checks before the weights load, and return the progress to go on from. This is collective.

    `fingerprints` are those of the run's data, frozen models and plugins as they are now. `other_models` are
    those that share the policy's ranks, by their paths.
    """
    if checkpoint:
        _check_resume(config, folder, checkpoint, steps, fingerprints)
        before = checkpoint.progress
    else:
        before = Progress(fingerprints={STARTING_MODEL: model.fingerprint()})
    if before.step < steps:
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                _check_disk(config, model, other_models, command, resumes=checkpoint is not None)
    if checkpoint is None:
        folder.record_config()
    folder.retention = retention.rule_for(config, fingerprints, before)
    noted = {
        "model_path": config.model.path,
        "adapter_path": config.model.adapter or before.adapter_path,
        "reference_path": config.reference.path,
        "critic_path": before.critic_path if checkpoint else config.critic.path,
        "fingerprints": before.fingerprints | dict(fingerprints),
        "retention": folder.retention,
        "training": card.describe_training(config, command, before.training),
    }
    return before.model_copy(update=noted)


def _check_resume(
    config: Config, folder: RunFolder, checkpoint: Checkpoint, steps: int, fingerprints: Mapping[str, str]
) -> None:
    """Refuse to resume `checkpoint` with a config or data that do not fit it. This is collective."""
    progress = checkpoint.progress
    changes = record.changes(config, progress, fingerprints) if distributed.rank() == 0 else ""
    is_finished = progress.step >= steps and folder.is_exported(progress.step)
    if record.REFERENCE in fingerprints and not is_finished:
        record.check_reference(config, progress, fingerprints[record.REFERENCE])
    if progress.model_path != config.model.path:
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                _check_same_weights(config, checkpoint)
    if is_finished:
        logger.info(
            "This run was already finished at step %d, so nothing is trained or changed. Its model is in %s. To train "
            "on, raise train.steps; to start again, name another output_dir.",
            progress.step,
            folder.path / "hf",
        )
        if changes:
            logger.warning("These settings differ from the run's, and have had no effect:%s", changes)
        raise AlreadyFinished(f"{folder.path} holds a finished run. Raise train.steps, or name another output_dir.")
    logger.info("Resuming from %s.", checkpoint.folder)
    if changes:
        logger.warning("The run goes on with a changed config:%s", changes)


def _check_same_weights(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse a changed `model.path`, unless the model that the run began with has only moved."""
    progress = checkpoint.progress
    began_with = _starting_fingerprint(config, checkpoint)
    if began_with is None:
        logger.warning(
            "This run began with %s, which is gone, so %s cannot be compared with it. The run goes on from its "
            "checkpoint.",
            progress.model_path,
            config.model.path,
        )
    elif began_with != _fingerprint_of(config.model.path, config.seed):
        raise _another_model(config, progress)


def _starting_fingerprint(config: Config, checkpoint: Checkpoint) -> str | None:
    """Return the fingerprint of the run's first weights. Checkpoints up to release 93a7aa4 do not record it."""
    progress = checkpoint.progress
    if STARTING_MODEL in progress.fingerprints:
        return progress.fingerprints[STARTING_MODEL]
    if checkpoint.manifest.lora:
        return checkpoint.model().fingerprint()
    path = progress.model_path
    if path in tiny.WRITERS:
        path = str(config.output_dir / "initial_model")
    try:
        return open_model(path).fingerprint()
    except UserError:
        return None


def _fingerprint_of(path: str, seed: int) -> str:
    if path not in tiny.WRITERS:
        return open_model(path).fingerprint()
    with tempfile.TemporaryDirectory() as scratch:
        tiny.WRITERS[path](Path(scratch), seed)
        return open_model(scratch).fingerprint()


def _another_model(config: Config, progress: Progress) -> UserError:
    return UserError(
        f"{config.output_dir} holds a run of another model, {progress.model_path}, and model.path is now "
        f"{config.model.path}. To resume the run, name its model again. To train this one, name another output_dir."
    )


def _check_disk(
    config: Config, model: HFCheckpoint, other_models: Mapping[str, Architecture], command: str, *, resumes: bool
) -> None:
    """Refuse a run whose first checkpoint cannot fit, and warn of one that will fill the disk later."""
    needs = disk.estimate(config, model.architecture, critic_architecture(config, model.architecture, other_models))
    if command != "train":
        needs = dataclasses.replace(needs, rollouts=0)
    free = shutil.disk_usage(config.output_dir).free
    # A resumed run's checkpoints link to the frozen weights that it has.
    first = needs.checkpoint if resumes else needs.checkpoint + needs.frozen
    if first > free:
        raise UserError(
            f"A checkpoint takes {first / GIB:,.2f} GiB, and the disk of {config.output_dir} has {free / GIB:,.2f} GiB "
            "free. Make room, or name an output_dir on another disk."
        )
    if needs.total > free and not resumes:
        logger.warning(
            "The disk of %s has %.1f GiB free, and the run may need %.1f. Make room, or lower checkpoint.keep.",
            config.output_dir,
            free / GIB,
            needs.total / GIB,
        )
