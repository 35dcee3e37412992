"""The part of the config that the trainer reads."""

from dataclasses import dataclass, replace
from typing import Self

from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.config.schema import Config, ModelConfig, OptimizerConfig, OutputHeadKind, TrainConfig


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The config sections that the trainer reads, and a few values derived from the other sections."""

    model: ModelConfig
    optimizer: OptimizerConfig
    train: TrainConfig
    algorithm: AlgorithmConfig
    seed: int
    temperature: float
    """The sampling temperature. The trainer computes all log-probs at this temperature."""
    norm_length: int
    """The constant that `seq-mean-token-sum-norm` divides by."""
    max_logprob_gap: float | None
    """The train-inference mismatch above which an update is refused. None turns the check off."""
    starts_as_reference: bool
    """Whether the model that the run started from is needed, as the KL reference or as a teacher."""
    output_head: OutputHeadKind = "lm"

    @property
    def copies_reference(self) -> bool:
        """Whether the KL reference needs a second copy of the weights.

        With LoRA it does not: the reference shares the frozen weights, unless the vision encoder trains too.
        """
        return self.starts_as_reference and (self.model.train_vision or not self.model.lora_rank)

    @classmethod
    def of(cls, config: Config) -> Self:
        """Return the trainer's settings for `config`."""
        algorithm = config.algorithm
        rollout = config.rollout
        return cls(
            model=config.model,
            optimizer=config.optimizer,
            train=config.train,
            algorithm=algorithm,
            seed=config.seed,
            temperature=rollout.temperature,
            norm_length=algorithm.norm_length or rollout.max_new_tokens,
            # Recorded trajectories come from older weights by design.
            max_logprob_gap=None if rollout.engine == "replay" else rollout.max_logprob_gap,
            starts_as_reference=config.learns_from_start or (config.needs_reference and config.reference.path is None),
            output_head=config.output_head,
        )

    @classmethod
    def of_critic(cls, config: Config) -> Self:
        """Return the settings of the critic's trainer. They are the policy's, without what only a policy has."""
        updates = config.critic.updates_per_step or config.train.updates_per_step
        only_for_policy = {"mtp_weight": 0.0, "replay_routes": False, "offload_weights": False}
        train = config.train.model_copy(update={"updates_per_step": updates, **only_for_policy})
        return replace(
            cls.of(config), train=train, max_logprob_gap=None, starts_as_reference=False, output_head="value"
        )
