"""Qwen3-Next, which has the layers of Qwen3.5 MoE, without its vision encoder and its multimodal RoPE.

It stores Gated DeltaNet's input projections as two matrices, whose rows are grouped by key head. The trainer keeps that
order, as vLLM does. So a tensor-parallel shard is one range of rows, and a LoRA adapter has the shape that PEFT's has.
"""

from collections.abc import Collection
from typing import Any

from model_bridges.architecture import Architecture
from model_bridges.families import common, qwen3_5
from model_bridges.mapping import MTP_PREFIX, Rule, Source


def translate(config: Any) -> Architecture:
    """Translate a transformers `Qwen3NextConfig`."""
    hybrid = qwen3_5.translate_hybrid(config, interleaved=True, has_replayssm=False)
    return common.with_experts(hybrid, config, shared_width=config.shared_expert_intermediate_size)


def table(model: Architecture, _names: Collection[str]) -> list[Rule]:
    """Return the language model's table."""
    shape = model.delta_net
    assert shape is not None
    input_projections = [
        Source("in_proj_qkvz.weight", (sum(shape.qkv_rows) + shape.value_rows, model.hidden)),
        Source("in_proj_ba.weight", (2 * shape.value_heads, model.hidden)),
    ]
    mixers = {"*": common.attention_rules(model), "G": qwen3_5.delta_net_rules(model, input_projections)}
    return common.stack_rules(model, "model.", mixers)


FAMILY = common.Family(
    models="Qwen3-Next",
    translate=translate,
    table=table,
    # The releases have `use_sliding_window`, which neither transformers nor vLLM reads.
    config_keys=(*common.EXPERTS_KEYS, "use_sliding_window"),
    passed_through=(f"{MTP_PREFIX}*",),
    mtp_table=qwen3_5.mtp_table,
)
