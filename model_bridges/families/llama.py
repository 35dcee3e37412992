"""Llama 2 and 3, and the models that use their architecture, such as SmolLM2."""

from typing import Any

from model_bridges.architecture import Architecture
from model_bridges.families import common


def translate(config: Any) -> Architecture:
    """Translate a transformers `LlamaConfig`."""
    return common.translate(config, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


FAMILY = common.Family(models="Llama 2 and 3, SmolLM2", translate=translate, table=common.table)
