"""Qwen2 and Qwen2.5, which are Llama with a bias on queries, keys and values."""

from typing import Any

from model_bridges.architecture import Architecture
from model_bridges.families import common


def translate(config: Any) -> Architecture:
    """Translate a transformers `Qwen2Config`."""
    return common.translate(config, qkv_bias=True)


FAMILY = common.Family(models="Qwen2, Qwen2.5", translate=translate, table=common.table)
