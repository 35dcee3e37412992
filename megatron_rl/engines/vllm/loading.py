"""This module changes a model that vLLM has just built: before it is compiled, and in memory that can sleep."""

import functools
from typing import Any

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from megatron_rl.engines.vllm import delta_rule, draft_kernel, fp8
from megatron_rl.engines.vllm import versions as vllm_versions
from megatron_rl.engines.vllm.draft_head import DraftHead


@functools.cache
def apply() -> None:
    load = DummyModelLoader.load_model

    def load_model(loader: Any, vllm_config: Any, *others: Any, **options: Any) -> Any:
        model = load(loader, vllm_config, *others, **options)
        if vllm_config.additional_config.get("fp8"):
            fp8.convert(model)
        if takes_several_steps(vllm_config) and not vllm_config.model_config.enforce_eager:
            model.deferred_states = _defer_states(model, vllm_config.scheduler_config.max_num_seqs)
        caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        if vllm_config.speculative_config and vllm_versions.has_known_runners() and not caches_prefixes:
            _use_draft_kernel()
        if type(model).__name__.endswith("MTP") and vllm_versions.drafts_in_fp8():
            model.draft_head = DraftHead(model)
        return model

    DummyModelLoader.load_model = load_model


def takes_several_steps(config: Any) -> bool:
    is_plain = not config.speculative_config and config.parallel_config.pipeline_parallel_size == 1
    is_ahead = config.scheduler_config.async_scheduling
    return vllm_versions.has_known_runners() and config.use_v2_model_runner and is_ahead and is_plain


def _defer_states(model: Any, sequences: int) -> delta_rule.DeferredStates | None:
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    layers = [layer for layer in model.modules() if isinstance(layer, gdn.QwenGatedDeltaNetAttention)]
    if not layers or any(dim.bit_count() > 1 for dim in (layers[0].head_k_dim, layers[0].head_v_dim)):
        return None
    dims = layers[0].head_k_dim, layers[0].head_v_dim
    states = delta_rule.DeferredStates((layer.A_log for layer in layers), sequences, *dims)
    gdn.fused_recurrent_gated_delta_rule_packed_decode = states
    return states


@functools.cache
def _use_draft_kernel() -> None:
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    general = gdn.fused_sigmoid_gating_delta_rule_update

    def update(**given: Any) -> Any:
        states = given["initial_state"]
        suits = states.dtype == torch.float32 and all(dim.bit_count() == 1 for dim in states.shape[2:])
        return (draft_kernel.verify if suits and "num_accepted_tokens" in given else general)(**given)

    gdn.fused_sigmoid_gating_delta_rule_update = update
