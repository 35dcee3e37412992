"""Requests with one prompt are prefilled once. vLLM's prefix cache does that only for whole blocks, and a hybrid's
blocks hold hundreds of tokens.

The first request, the leader, computes all of the prompt but its last token. The others wait for that, and start from a
copy of its cache.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.worker import gpu_model_runner, utils
from vllm.v1.worker.gpu import model_runner

SHORTEST_PROMPT = 8
COPIES_AT_ONCE = 128


@functools.cache
def copy_in_parts() -> None:
    """In a worker. vLLM would gather all of a step's copies first, which takes gigabytes."""

    def copy(caches: Any, blocks: int, copies: list[KVCacheBlockCopy]) -> None:
        for part in itertools.batched(copies, COPIES_AT_ONCE):
            utils.copy_kv_cache_blocks_inplace(caches, blocks, part)

    for runner in (gpu_model_runner, model_runner):
        vars(runner)["copy_kv_cache_blocks_inplace"] = copy


class Forking:
    """Making one puts it around three of the scheduler's methods."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._leaders: dict[Hashable, Any] = {}
        """By their prompts, until those are computed."""
        self._followers: dict[str, list[Any]] = {}
        """By their leader's id. They are in none of the scheduler's queues."""
        self._add, scheduler.add_request = scheduler.add_request, self._add_or_hold
        self._schedule, scheduler.schedule = scheduler.schedule, self._schedule_with_forks
        self._split = scheduler._mamba_block_aligned_split if scheduler.need_mamba_block_aligned_split else None
        scheduler.need_mamba_block_aligned_split, scheduler._mamba_block_aligned_split = True, self._chunk

    def _add_or_hold(self, request: Any) -> None:
        self._add(request)
        if request.num_prompt_tokens >= SHORTEST_PROMPT and request.sampling_params.prompt_logprobs is None:
            prompt = *request.prompt_token_ids, *(image.identifier for image in request.mm_features)
            if (leader := self._leaders.setdefault(prompt, request)) is not request:
                self._scheduler.waiting.remove_request(request)
                self._followers.setdefault(leader.request_id, []).append(request)

    def _chunk(self, request: Any, tokens: int, *cached: int) -> int:
        """How many of the tokens to compute in this step."""
        tokens = self._split(request, tokens, *cached) if self._split else tokens
        if request.request_id not in self._followers:
            return tokens
        return min(tokens, request.num_prompt_tokens - 1 - request.num_computed_tokens - sum(cached) or 1)

    def _schedule_with_forks(self, *arguments: Any) -> Any:
        self._cache.new_step_starts()  # Only then are the last step's blocks found in the prefix cache.
        forks = {}
        for prompt, leader in reversed(list(self._leaders.items())):
            if leader.is_finished() or leader.num_computed_tokens >= leader.num_prompt_tokens - 1:
                del self._leaders[prompt]
                for request in reversed(self._followers.pop(leader.request_id, ())):
                    if not request.is_finished():
                        self._scheduler.waiting.prepend_request(request)
                        forks[request] = self._fork(leader, request)
        output = self._schedule(*arguments)
        for request, copies in forks.items():
            if request.request_id in output.num_scheduled_tokens:
                output.kv_cache_block_copies = [*(output.kv_cache_block_copies or ()), *copies]
            else:  # The leader moves on, so a request with no place in this step will compute its own prompt.
                self._cache.free(request)
                request.num_computed_tokens = 0
        return output

    def _fork(self, leader: Any, request: Any) -> list[KVCacheBlockCopy]:
        """Give the request blocks for what the prefix cache lacks. Without copies it starts as any other does."""
        computed = request.num_prompt_tokens - 1
        if leader.is_finished() or leader.num_computed_tokens != computed:
            return []
        shared, cached, _ = self._cache.get_computed_blocks(request)
        if cached == computed:
            return []
        new = self._cache.allocate_slots(request, computed - cached, cached, shared, delay_cache_blocks=True)
        if new is None:
            return []
        request.num_computed_tokens = computed
        empty = {block.block_id for group in new.blocks for block in group if not block.is_null}
        groups = zip(*(self._cache.get_block_ids(each.request_id) for each in (leader, request)), strict=True)
        pairs = (pair for theirs, own in groups for pair in zip(theirs, own, strict=False))
        return [KVCacheBlockCopy(source, target) for source, target in pairs if target in empty]
