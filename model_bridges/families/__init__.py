"""The supported model families. Each is a config translation and a weight table; docs/models.md says how to add one."""

from model_bridges.families import llama, qwen2, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen3_next
from model_bridges.families.common import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5_moe.FAMILY,
    "qwen3_5_moe_text": qwen3_5_moe.FAMILY,
}
"""The families, by the `model_type` in config.json."""


def describe_families() -> str:
    """List the supported models for an error's message, each with its values of `model_type`."""
    types_by_models: dict[str, list[str]] = {}
    for model_type, family in FAMILIES.items():
        types_by_models.setdefault(family.models, []).append(model_type)
    return "; ".join(f"{models} ({', '.join(types)})" for models, types in types_by_models.items())
