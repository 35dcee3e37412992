"""Each command reads only some of a config, so that one file can serve them all. This module resets the rest."""

import logging
from typing import override

from megatron_rl.algorithms.preference import PreferenceLoss
from megatron_rl.config import AlgorithmConfig, Config
from megatron_rl.config.preference import PreferenceConfig
from megatron_rl.config.schema import OutputHeadKind
from megatron_rl.config.without_rl import without_rl
from megatron_rl.run.defaults import Command
from model_bridges.errors import UserError

_MEAN_OVER_PAIRS = AlgorithmConfig(aggregation="seq-mean-token-sum")
"""The shares of a pair's sequences add up to 1, so this aggregation is the mean over the pairs."""
logger = logging.getLogger(__name__)


class _DPOConfig(Config):
    """The config of a `dpo` run, in which the preference loss decides whether there is a reference model."""

    @property
    @override
    def needs_reference(self) -> bool:
        return PreferenceLoss(self.preference, self.algorithm.options).needs.reference


class _RewardModelConfig(Config):
    """The config of a `reward-model` run."""

    @property
    @override
    def output_head(self) -> OutputHeadKind:
        return "score"


def for_command(config: Config, command: Command) -> Config:
    """Return `config` without the settings that `command` ignores."""
    match command:
        case "sft":
            return without_rl(config)
        case "dpo":
            return _for_dpo(config)
        case "reward-model":
            return _for_reward_model(config)
        case _:
            return config


def _for_dpo(config: Config) -> Config:
    algorithm = _MEAN_OVER_PAIRS.model_copy(update={"options": config.algorithm.options})
    sections = dict(without_rl(config)) | {"algorithm": algorithm, "reference": config.reference}
    return _DPOConfig.model_construct(config.model_fields_set, **sections)


def _for_reward_model(config: Config) -> Config:
    config = without_rl(config)
    # Those who use a reward model apply its chat template with no arguments, so training must too.
    if config.data.rendered_prompts:
        raise UserError("A reward model applies its chat template to messages. Unset data.rendered_prompts.")
    if config.data.template_variables:
        logger.info("A reward model's chat template gets neither data.enable_thinking nor data.chat_template_kwargs.")
    if config.train.always_trains_mtp:
        logger.info("A reward model has no MTP layer, so train.mtp_weight has no effect.")
    sections = dict(config) | {
        "algorithm": _MEAN_OVER_PAIRS,
        "data": config.data.model_copy(update={"enable_thinking": None, "chat_template_kwargs": {}}),
        "train": config.train.model_copy(update={"mtp_weight": 0.0}),
        "preference": config.preference.model_copy(update={"loss": PreferenceConfig().loss}),
    }
    return _RewardModelConfig.model_construct(config.model_fields_set, **sections)
