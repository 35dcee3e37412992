"""This module says where `rollout.speculative_tokens=auto` turns speculative decoding on."""

from megatron_rl.config import RolloutConfig
from megatron_rl.planning.engine_memory import EngineMemory

AUTO_DRAFT_TOKENS = 3
MIN_CACHE_WITH_DRAFTS = 0.75
"""With draft tokens, the cache must still hold this share of the sequences that it holds without them."""


def may_draft(rollout: RolloutConfig) -> bool:
    """Return whether the settings leave it to `auto` to use a model's MTP layer, in engines on GPUs."""
    if rollout.speculative_tokens != "auto" or "speculative_config" in rollout.vllm:
        return False
    # Without our optimizations, an engine cannot stop drafting where that makes it slower.
    return rollout.uses_vllm(on_gpus=True) and rollout.vllm_optimizations


def with_drafts(rollout: RolloutConfig) -> RolloutConfig:
    """Return `rollout` with the draft tokens of `auto`."""
    return rollout.model_copy(update={"speculative_tokens": AUTO_DRAFT_TOKENS})


def keeps_its_cache(drafting: EngineMemory, plain: EngineMemory) -> bool:
    """Return whether an engine with draft tokens has nearly as much room for sequences as one without."""
    return drafting.cache_share >= MIN_CACHE_WITH_DRAFTS * plain.cache_share
