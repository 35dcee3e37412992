"""Qwen3.5 MoE, which replaces each MLP of Qwen3.5 with routed experts and a gated shared expert."""

from dataclasses import replace
from typing import Any

from model_bridges.architecture import Architecture
from model_bridges.families import common, qwen3_5


def translate(config: Any) -> Architecture:
    """Translate a transformers `Qwen3_5MoeConfig` or `Qwen3_5MoeTextConfig`."""
    text = config.get_text_config()
    return common.with_experts(qwen3_5.translate(config), text, shared_width=text.shared_expert_intermediate_size)


FAMILY = replace(
    qwen3_5.FAMILY,
    models="Qwen3.5 and Qwen3.6 MoE",
    translate=translate,
    engine_class="Qwen3_5MoeForConditionalGeneration",
)
