"""Dense Qwen3, which is Llama with a norm on each query and key head."""

from typing import Any

from model_bridges.architecture import Architecture
from model_bridges.families import common


def translate(config: Any) -> Architecture:
    """Translate a transformers `Qwen3Config`."""
    return common.translate(config, qk_norm=True, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


FAMILY = common.Family(models="dense Qwen3", translate=translate, table=common.table)
