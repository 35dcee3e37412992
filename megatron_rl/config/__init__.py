"""`schema` and `tasks` define the config's sections, and `loading` reads them from a file."""

from megatron_rl.config.schema import (
    Aggregation,
    AlgorithmConfig,
    Config,
    EvalConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    RolloutConfig,
    TrainConfig,
)
from megatron_rl.config.tasks import DataConfig, EnvConfig, RewardConfig, SandboxConfig

__all__ = [
    "Aggregation",
    "AlgorithmConfig",
    "Config",
    "DataConfig",
    "EnvConfig",
    "EvalConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RewardConfig",
    "RolloutConfig",
    "SandboxConfig",
    "TrainConfig",
]
