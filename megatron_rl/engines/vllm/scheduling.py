"""These are a repair of vLLM's scheduler, a short cut for the V1 runner, and a rule for when requests join."""

import itertools
import math
import time
from typing import Any

from megatron_rl.engines.vllm import versions as vllm_versions

MARGIN = 4
"""Near a block's edge vLLM also frees and caches blocks, a step or two late when it schedules ahead."""
JOINING_SHARE, LONGEST_WAIT = 1 / 8, 0.25
"""New requests join when they are this share of those that decode, or after so many seconds."""


def clear_first_states(scheduler: Any) -> None:
    """A first step of one token counts as decoding, and would read the recurrent state left in its blocks.

    That is a prompt of one token, or one of which only a token fits into a batch.
    """
    if not (vllm_versions.has_known_runners() and scheduler.has_mamba_layers):
        return
    schedule = scheduler.schedule

    def clearing(*arguments: Any) -> Any:
        output = schedule(*arguments)
        for key, tokens in output.num_scheduled_tokens.items():
            # vLLM pads such a step with drafts, where there are any.
            if scheduler.requests[key].num_computed_tokens == tokens <= 1 + scheduler.num_spec_tokens:
                blocks = itertools.chain(*scheduler.kv_cache_manager.get_block_ids(key))
                output.new_block_ids_to_zero = [*(output.new_block_ids_to_zero or ()), *blocks]
        return output

    scheduler.schedule = clearing


def gather_prefills(scheduler: Any) -> None:
    """A step with a prefill is no CUDA graph, and takes several times as long. Agents would bring one to every step."""
    if not vllm_versions.has_known_runners():
        return
    schedule, due = scheduler.schedule, math.inf

    def ready() -> int:
        return min(len(scheduler.requests), scheduler.max_num_running_reqs) - len(scheduler.running)

    def gathering(*_: Any) -> Any:
        nonlocal due
        if (count := ready()) > 0:
            is_enough = count >= JOINING_SHARE * len(scheduler.running)
            is_begun = any(request.is_prefill_chunk for request in scheduler.running)
            due = 0 if is_enough or is_begun else min(due, time.monotonic() + LONGEST_WAIT)
        scheduler.prefill_capacity_bound = False  # With it, vLLM would not wait while its places are all taken.
        output = schedule(count > 0 and time.monotonic() < due)
        due = due if ready() > 0 else math.inf
        return output

    scheduler.schedule = gathering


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
