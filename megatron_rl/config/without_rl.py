"""The config of a command that does not sample, such as `sft`."""

from megatron_rl.config.algorithm import AlgorithmConfig
from megatron_rl.config.critic import CriticConfig
from megatron_rl.config.schema import Config
from megatron_rl.config.teacher import ReferenceConfig, TeacherConfig


def without_rl(config: Config) -> Config:
    """Reset RL's models, temperature, aggregation and offloading, so that one file can serve both commands."""
    rollout = config.rollout.model_copy(update={"temperature": 1.0, "max_staleness": 0})
    defaults = {
        "algorithm": AlgorithmConfig(),
        "critic": CriticConfig(),
        "teacher": TeacherConfig(),
        "reference": ReferenceConfig(),
    }
    data = config.data
    if data.mix:
        mix = {name: entry.model_copy(update={"teacher": None, "rewards": None}) for name, entry in data.mix.items()}
        data = data.model_copy(update={"mix": mix})
    train = config.train
    if train.are_weights_offloaded:
        train = train.model_copy(update={"offload_weights": "auto"})
    return config.model_copy(update=defaults | {"rollout": rollout, "data": data, "train": train})
