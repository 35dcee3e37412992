"""Give each data set of `data.mix` its own settings."""

from dataclasses import dataclass

from megatron_rl.config.data import DataConfig
from megatron_rl.config.tasks import EnvConfig, RewardConfig

_NOT_IN_DATA_CONFIG = ("env", "rewards", "weight", "teacher")
"""The keys of a `data.mix` entry that do not override a key of `data`."""


@dataclass(frozen=True)
class SetConfig:
    """The config sections of one data set. Without `data.mix` they are those of the run, and the name is empty."""

    data: DataConfig
    env: EnvConfig
    rewards: list[RewardConfig]
    name: str = ""
    weight: float = 1.0
    """The set's mixing weight at step 1."""


def resolve_data_sets(data: DataConfig, env: EnvConfig, rewards: list[RewardConfig]) -> list[SetConfig]:
    """Return one config per set of `data.mix`, or only the run's without a mix. A set inherits what it leaves unset."""
    data_sets = []
    for name, entry in data.mix.items():
        overrides = {key: value for key, value in entry if value is not None and key not in _NOT_IN_DATA_CONFIG}
        data_set = SetConfig(
            data=data.model_copy(update=overrides | {"mix": {}}),
            env=env if entry.env is None else entry.env,
            rewards=rewards if entry.rewards is None else entry.rewards,
            name=name,
            weight=entry.weight_at(1),
        )
        data_sets.append(data_set)
    return data_sets or [SetConfig(data, env, rewards)]
