"""Qwen3.5 MoE replaces each MLP with routed experts, plus a shared expert behind a gate."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from model_bridges.architecture import Architecture, ExpertsShape
from model_bridges.families import common, qwen3_5
from model_bridges.mapping import ExpertParallel, Replicated, Rule, Source


def translate(config: Any) -> Architecture:
    text = config.get_text_config()
    experts = ExpertsShape(text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size)
    return replace(qwen3_5.translate(config), experts=experts)


def moe_rules(model: Architecture) -> list[Rule]:
    shape, hidden = model.experts, model.hidden
    assert shape is not None
    return [
        Replicated.of("router.weight", Source("gate.weight", (shape.count, hidden))),
        ExpertParallel.of(
            "experts.gate_up.weight", Source("experts.gate_up_proj", (shape.count, 2 * shape.width, hidden))
        ),
        ExpertParallel.of("experts.down.weight", Source("experts.down_proj", (shape.count, hidden, shape.width))),
        Replicated.of("shared_gate", Source("shared_expert_gate.weight", (1, hidden))),
        *(rule.under("shared.", "shared_expert.") for rule in common.mlp_rules(model)),
    ]


def table(model: Architecture, names: Collection[str]) -> list[Rule]:
    return qwen3_5.stack_rules(model, names, moe_rules(model))


def mtp_table(model: Architecture) -> list[Rule]:
    return qwen3_5.mtp_rules(model, moe_rules(model))


FAMILY = replace(qwen3_5.FAMILY, translate=translate, table=table, mtp_table=mtp_table)
