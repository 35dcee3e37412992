"""This is a short cut in vLLM's scheduler, which is what a small model's decoding waits for."""

from typing import Any

from megatron_rl.engines.vllm import versions as vllm_versions

MARGIN = 4
"""Near a block's edge vLLM also frees and caches blocks, a step or two late when it schedules ahead."""


def skip_needless_allocation(scheduler: Any) -> None:
    """vLLM asks every cache group for blocks for every token, though a token inside a block needs none."""
    if (sizes := vllm_versions.block_sizes(scheduler.kv_cache_config)) is None:
        return
    manager = scheduler.kv_cache_manager
    allocate, nothing = manager.allocate_slots, manager.empty_kv_cache_blocks

    def allocate_slots(request: Any, tokens: int, *others: Any, **options: Any) -> Any:
        position = request.num_computed_tokens
        if tokens == 1 and position > request.num_prompt_tokens + MARGIN and not options.get("num_lookahead_tokens"):
            for size in sizes:
                if (position + MARGIN) % size < 2 * MARGIN:
                    break
            else:
                return nothing
        return allocate(request, tokens, *others, **options)

    manager.allocate_slots = allocate_slots
