"""This module sets a run up, from the start or from its newest checkpoint."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from megatron_rl.checkpoint import state
from megatron_rl.checkpoint.manifest import STARTING_ADAPTER, Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.checkpoint.starting_adapter import StartingAdapter
from megatron_rl.config import Config
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.monitor import Monitor
from megatron_rl.run import defaults, early_checks, ending, exports, fitting, lora, resuming
from megatron_rl.run.batch_source import BatchSource, SourceContext
from megatron_rl.run.checkpoint_manager import CheckpointManager
from megatron_rl.run.critic_source import open_critic
from megatron_rl.run.folder import RunFolder
from megatron_rl.run.frozen_models import FrozenModels
from megatron_rl.run.objective import check_objective
from megatron_rl.run.plugin_files import PluginFiles
from megatron_rl.run.replay_source import ReplaySource
from megatron_rl.run.rollout_manager import RolloutManager
from megatron_rl.run.run import OnStep, Run
from megatron_rl.run.starting import checked_layout, fetch_data, starting_model
from megatron_rl.run.step_logger import StepLogger
from megatron_rl.run.watchdog import Watchdog
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils import allocator
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import check_adapters
from model_bridges.runtime import distributed
from model_bridges.spec import ModelSpec

logger = logging.getLogger(__name__)

type MakeSource = Callable[[SourceContext], BatchSource]


def make_rl_source(context: SourceContext) -> BatchSource:
    return ReplaySource(context) if context.config.rollout.engine == "replay" else RolloutManager(context)


@contextlib.asynccontextmanager
async def open_run(
    config: Config,
    make_source: MakeSource = make_rl_source,
    *,
    command: defaults.Command = "train",
    on_step: OnStep | None = None,
    is_own_loop: bool = False,
) -> AsyncIterator[Run]:
    """Start or resume a run. Leaving the context saves it, and exports its model. This is collective.

    Everything that a user can get wrong is checked before a model loads. A user's own loop may bring its own loss,
    advantage and evaluation, so with `is_own_loop` those of the config need not be complete.
    """
    with phase("Waiting for the other ranks", announce=False):
        distributed.join()
    with phase("Reading the model's config", announce=False):
        config = defaults.with_agreed_defaults(config, command)
    has_rows = _reads_rows(config, command)

    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(config.parallel.timeout))
        with distributed.raise_on_all_ranks():
            _check_config(config, command, is_own_loop=is_own_loop)

        # Find the model: a checkpoint in the run's folder, or else `model.path`.
        folder = stack.enter_context(RunFolder(config))
        checkpoint = folder.newest_checkpoint()
        folder.claim(command, resumes=checkpoint is not None)
        hardware = fitting.Hardware.measure()
        model = _open_model(config, checkpoint, hardware, command)
        with distributed.raise_on_all_ranks():
            adapter = lora.adapter_for_run(config, model, checkpoint.progress if checkpoint else None)
        frozen = FrozenModels(config, model)
        critic_source = open_critic(config, model, frozen, checkpoint)
        other_models = frozen.architectures | (critic_source.architectures if critic_source else {})

        # Read the data, and plan the memory.
        with phase("Reading the data"), distributed.raise_on_all_ranks():
            fetch_data(config, ("train", "eval") if has_rows else ())
            layout = checked_layout(config, model.architecture, distributed.size(), other_models)
            context = SourceContext(
                config=config,
                model=model,
                layout=layout,
                progress=checkpoint.progress if checkpoint else Progress(),
                other_models=other_models,
                hardware=hardware,
            )
            source = make_source(context)
            spec = _resolve_model_spec(config, model, source)
            check_adapters(spec.lora, model, layout)
            if spec.vision:
                frozen.check_images()
            if critic_source:
                critic_source.check(frozen, layout, has_images=spec.vision, steps=source.steps)
        config = defaults.with_system_prompts(config, source.system_prompts)
        folder.config = config
        if has_rows and not config.has_held_out:
            logger.info("There is no data.eval, so nothing is evaluated. data.holdout=0.05 holds out 5% of the rows.")

        # Compare all that with the run that is being resumed.
        folder.plugins = PluginFiles(config)
        fingerprints = source.fingerprints | frozen.fingerprints(has_images=spec.vision) | folder.plugins.fingerprints
        if adapter:
            fingerprints[STARTING_ADAPTER] = adapter.fingerprint()
        fingerprints |= exports.use_chat_template(config, model)
        progress = resuming.starting_progress(
            config,
            folder,
            checkpoint,
            model,
            command=command,
            steps=source.steps,
            fingerprints=fingerprints,
            other_models=other_models,
        )

        # The engines start while the trainer loads, unless there is no room for both.
        engines = stack.enter_context(source.engines) if source.engines else None
        if engines and engines.starts_first:
            await engines.router.started()
            await engines.router.sleep()
        if source.plan and source.plan.recomputes:
            stack.enter_context(allocator.expandable_segments())
        fitted = fitting.with_choices(config, source.plan)
        trainer = _load_trainer(fitted, layout, model, spec, frozen=frozen, adapter=adapter, checkpoint=checkpoint)
        critic = critic_source.load(fitted, trainer, adapter) if critic_source else None
        _log_setup(config, layout, trainer, source)
        trainer.warm_up()
        if engines and not engines.starts_first:
            await engines.router.started()

        monitor = stack.enter_context(Monitor(config, source.steps, progress.step)) if distributed.rank() == 0 else None
        saver = state.Saver(trainer, folder.prune, critic.trainer if critic else None)
        stack.callback(saver.close)
        checkpoints = CheckpointManager(
            config.checkpoint,
            folder,
            saver,
            progress=_with_comparable_history(progress, config),
            last_checkpoint=checkpoint.folder if checkpoint else None,
        )
        run = Run(
            config=config,
            folder=folder,
            trainer=trainer,
            critic=critic,
            source=source,
            checkpoints=checkpoints,
            step_logger=StepLogger(config, monitor, first_step=progress.step + 1, last_step=source.steps),
            on_step=on_step,
        )
        for stage in (*trainer.model.stages, *(critic.trainer.model.stages if critic else ())):
            stage.register_forward_pre_hook(watchdog.count_pass)
        with ending.saving_at_the_end(run, watchdog):
            yield run


def _reads_rows(config: Config, command: defaults.Command) -> bool:
    """Return whether the run reads the rows that `data` names. A replay reads its recording instead."""
    return command != "train" or config.rollout.engine != "replay"


def _check_config(config: Config, command: defaults.Command, *, is_own_loop: bool) -> None:
    """Make the checks that need no file of the model or the data."""
    evaluates = config.has_held_out and _reads_rows(config, command)
    if config.checkpoint.keep_best and not evaluates and not is_own_loop:
        raise UserError(
            "checkpoint.keep_best needs evaluations. Set data.eval or data.holdout, with an engine that samples."
        )
    if command == "train" and config.rollout.is_colocated:
        early_checks.check_gpus_can_be_shared(
            "the trainer and its engine", "sample on other GPUs with rollout.engine=remote"
        )
    if command == "train" and not is_own_loop:
        check_objective(config)


def _open_model(
    config: Config, checkpoint: Checkpoint | None, hardware: fitting.Hardware, command: defaults.Command
) -> HFCheckpoint:
    """Open the weights that the run starts from. A new run's model is checked before it is downloaded."""
    if checkpoint:
        model = resuming.resumed_model(config, checkpoint)
    else:
        with phase("Reading the models' configs", announce=False):
            early_checks.check_training(config, hardware, command)
        model = starting_model(config)
    if config.train.always_trains_mtp:
        model.require_mtp("train.mtp_weight is set")
    return model


def _resolve_model_spec(config: Config, model: HFCheckpoint, source: BatchSource) -> ModelSpec:
    engines_draft = source.engines is not None and source.engines.placement.spec.drafts > 0
    settings = TrainerSettings.of(fitting.with_choices(config, source.plan))
    return resolve_model_spec(settings, model, has_images=source.has_images, engines_draft=engines_draft)


def _load_trainer(
    config: Config,
    layout: Layout,
    model: HFCheckpoint,
    spec: ModelSpec,
    *,
    frozen: FrozenModels,
    adapter: StartingAdapter | None,
    checkpoint: Checkpoint | None,
) -> Trainer:
    """Build the trainer with its frozen models, and restore a checkpoint's optimizer. This is collective."""
    with phase("Loading the weights"), distributed.raise_on_all_ranks():
        settings = TrainerSettings.of(config)
        reference = frozen.reference
        if reference and adapter and settings.copies_reference:
            reference = adapter.merged_into(reference)
        trainer = Trainer(settings, layout, model, reference, spec=spec, read_adapter=adapter.read if adapter else None)
        trainer.teachers = frozen.load_teachers(trainer)
        if checkpoint:
            state.restore_optimizer(trainer, checkpoint)
    return trainer


def _log_setup(config: Config, layout: Layout, trainer: Trainer, source: BatchSource) -> None:
    logger.info(
        "Training on %d %s rank(s) in %s with %s. Kernels: %s. Engine: %s.",
        distributed.size(),
        distributed.device().type,
        config.model.dtype,
        layout.describe(),
        trainer.describe_kernels(),
        source.description,
    )


def _with_comparable_history(progress: Progress, config: Config) -> Progress:
    """Forget the mismatch of earlier steps if the run resumes in another precision, such as FP8."""
    settings = config.precision_fingerprint
    if settings == progress.gap_settings:
        return progress
    return progress.model_copy(update={"gap_history": [], "gap_settings": settings})
