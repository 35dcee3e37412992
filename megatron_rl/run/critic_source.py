"""This module opens the model that a run's critic starts or resumes from, checks it, and loads the critic."""

import logging

from megatron_rl.checkpoint import state
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.checkpoint.starting_adapter import StartingAdapter
from megatron_rl.config import Config
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.run.frozen_models import FrozenModels
from megatron_rl.run.starting import starting_model
from megatron_rl.training.critic import Critic
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import check_adapters
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


def open_critic(
    config: Config, policy: HFCheckpoint, frozen: FrozenModels, checkpoint: Checkpoint | None
) -> "CriticSource | None":
    """Return the source of the run's critic, if it has one. `checkpoint` is the one it resumes. This is collective."""
    saved = checkpoint.critic() if checkpoint else None
    if checkpoint and config.has_critic != (saved is not None):
        raise UserError(
            f"{config.output_dir} holds a run {'with' if saved else 'without'} a critic, and algorithm.advantage "
            f"now needs {'none' if saved else 'one'}. Resume with the run's own advantage, or name the run as "
            "model.path for a run in another output_dir."
        )
    if not config.has_critic:
        return None
    path = config.critic.path
    if checkpoint and saved:
        began_with = checkpoint.progress.critic_path
        if began_with and path is None:
            raise UserError(
                f"The critic of {config.output_dir} began as {began_with}, and not as the policy. Set critic.path to "
                "that again, or start a run in another output_dir."
            )
        if path:
            logger.info("The critic resumes from its checkpoint, so critic.path is not read.")
        return CriticSource(config, saved.model(), saved)
    if path is None:
        return CriticSource(config, policy, None)
    frozen.check_vocabulary("critic.path", path)
    return CriticSource(config, starting_model(config, path, needs_lm_head=False), None)


class CriticSource:
    """The critic's model, before its weights load. `saved` is its checkpoint, if the run resumes."""

    def __init__(self, config: Config, model: HFCheckpoint, saved: Checkpoint | None) -> None:
        self._config = config
        self._saved = saved
        self.model = model
        self.architectures = {config.critic.path: model.architecture} if config.critic.path else {}
        """Its architecture by its path, unless it is the policy's."""

    def check(self, frozen: FrozenModels, layout: Layout, *, has_images: bool, steps: int) -> None:
        """Refuse a model that cannot be the run's critic, and warn of a run that ends during its warm-up.

        `layout` is the policy's.
        """
        config = self._config
        if has_images:
            frozen.check_images_of(config.critic.path or config.model.path, self.model)
        spec = resolve_model_spec(TrainerSettings.of_critic(config), self.model, has_images=has_images)
        check_adapters(spec.lora, self.model, layout.beside(self.model.architecture))
        # The targets are the policy's, and a critic of another architecture may lack some of those modules.
        if spec.lora and spec.lora.targets_problem(self.model.table):
            logger.info("The critic lacks some of the policy's LoRA targets, so it has adapters on the others.")
        if steps <= config.critic.warmup_steps:
            logger.warning(
                "All %d step(s) of this run are within critic.warmup_steps, so only the critic is trained. Lower that "
                "key, or raise train.steps.",
                steps,
            )

    def load(self, config: Config, policy: Trainer, adapter: StartingAdapter | None) -> Critic:
        """Build the critic on the policy's ranks. `config` has the memory plan's choices. This is collective."""
        starts_as_policy = self._saved is None and config.critic.path is None
        settings = TrainerSettings.of_critic(config)
        # The two models' gradients are never needed at the same time.
        policy.optimizer.release_gradients()
        with phase("Loading the critic"), distributed.raise_on_all_ranks():
            trainer = Trainer(
                settings,
                policy.model.layout.beside(self.model.architecture),
                self.model,
                spec=resolve_model_spec(settings, self.model, has_images=policy.model.spec.vision),
                read_adapter=adapter.read if adapter and starts_as_policy else None,
                reuses_process_groups=True,
                base=policy.model if config.critic_shares_base else None,
            )
            if self._saved:
                state.restore_optimizer(trainer, self._saved)
        return Critic(config.critic, trainer)
