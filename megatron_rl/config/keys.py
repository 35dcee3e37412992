"""Read and replace a config's values by their dotted keys, such as `optimizer.lr`."""

from collections.abc import Mapping
from typing import Any

from megatron_rl.config.schema import Config


def value_of(config: Config, key: str) -> Any:
    """Return the value of a key in one of the config's sections."""
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with these values. They are not validated."""
    for key, value in values.items():
        section, name = key.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config
