"""Qwen3-MoE, which replaces some or all MLPs of Qwen3 with routed experts. It has no shared expert."""

from typing import Any

from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.families import common, qwen3


def translate(config: Any) -> Architecture:
    """Translate a transformers `Qwen3MoeConfig`."""
    # This config has no `layer_types`: a window applies to every layer.
    if config.sliding_window:
        raise UserError("sliding-window attention is not supported")
    return common.with_experts(qwen3.translate(config), config)


FAMILY = common.Family(
    models="Qwen3-MoE",
    translate=translate,
    table=common.table,
    # The releases have `max_window_layers`, which neither transformers nor vLLM reads.
    config_keys=(*common.EXPERTS_KEYS, "max_window_layers"),
)
