"""These are all the settings that training reads."""

from dataclasses import dataclass
from typing import Self

from megatron_rl.config.schema import AlgorithmConfig, Config, ModelConfig, OptimizerConfig, TrainConfig


@dataclass(frozen=True)
class TrainerSettings:
    model: ModelConfig
    optimizer: OptimizerConfig
    train: TrainConfig
    algorithm: AlgorithmConfig
    seed: int
    temperature: float
    """That of sampling, at which all log-probs are taken."""
    norm_length: int
    max_logprob_gap: float | None
    """The train-inference mismatch at which an update is refused."""

    @classmethod
    def of(cls, config: Config) -> Self:
        rollout = config.rollout
        return cls(
            *(config.model, config.optimizer, config.train, config.algorithm, config.seed, rollout.temperature),
            norm_length=config.algorithm.norm_length or rollout.max_new_tokens,
            # Recorded trajectories come from older weights by design.
            max_logprob_gap=None if rollout.engine == "replay" else rollout.max_logprob_gap,
        )
