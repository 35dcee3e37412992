"""Our subclass of vLLM's scheduler. It batches prefills, forks prompts, and books multi-step decoding or drafts."""

import math
import time
from collections.abc import Sequence
from typing import Any, override

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from megatron_rl.engines.draft_lengths import DraftLengths
from megatron_rl.engines.vllm import patches
from megatron_rl.engines.vllm.multi_step import MultiStep, booking_of, lookahead_tokens
from megatron_rl.engines.vllm.prompt_forks import Fork, PromptForks
from megatron_rl.engines.vllm.settings import Settings

MIN_PREFILL_SHARE = 1 / 8
"""Waiting requests are prefilled once they are this share of the running ones."""
MAX_PREFILL_WAIT = 0.25
"""Fewer waiting requests are prefilled after this many seconds."""


class RolloutScheduler(AsyncScheduler):
    """vLLM's scheduler with our optimizations for RL rollouts.

    `schedule` shows their order: followers are forked, prefills are admitted or deferred, vLLM schedules its step, and
    a batch that only decodes is extended to several decode steps. With speculative decoding, each step also gets the
    draft length that is fastest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._forks = PromptForks(self.kv_cache_manager)
        self._forks_prompts = self.has_mamba_layers and self.why_no_prompt_forks() is None
        self._prefill_deadline = math.inf
        self._multi_step = MultiStep(
            self.requests,
            max_model_len=self.max_model_len,
            state_block_size=self.cache_config.mamba_block_size if self.need_mamba_block_aligned_split else None,
        )
        self._draft_lengths: DraftLengths | None = None
        if Settings.read(self.vllm_config).adaptive_drafts:
            self._draft_lengths = DraftLengths(self.num_spec_tokens)
        self._last_output_time = time.perf_counter()

    def why_no_prompt_forks(self) -> str | None:
        """Return why a hybrid model's prompts cannot be forked, or None if they can."""
        if self.aux_output_connector is not None:
            return "router replay needs each request's own routes"
        if self.connector is not None or self.use_pp or self.prefill_chunk_alignment > 1:
            return "it has not run with a KV connector, pipeline parallelism or batch invariance"
        return None

    def why_no_adaptive_drafts(self) -> str | None:
        """Return why the draft lengths do not follow the measured times and acceptance, or None if they do."""
        return None if self._draft_lengths else "the config fixes their number"

    def enable_multi_step(self, max_batches: Sequence[int]) -> None:
        """Book several decode steps from now on. `max_batches` has the workers' largest batch for each draft length."""
        self._multi_step.max_batches = max_batches
        # vLLM then allocates the cache blocks for the further steps.
        self.num_lookahead_tokens = self.vllm_config.num_lookahead_tokens + lookahead_tokens(self.num_spec_tokens)

    @override
    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self._forks_prompts and self._forks.hold(request):
            self.waiting.remove_request(request)

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        forks = self._queue_forks()
        output = super().schedule(throttle_prefills=self._should_defer_prefills() or throttle_prefills)
        self._add_block_copies(forks, output)
        if self._num_admissible() <= 0:
            self._prefill_deadline = math.inf
        drafts_are_hopeless = self._draft_lengths is not None and self._draft_lengths.are_hopeless
        self._multi_step.book(output, drafts_are_hopeless=drafts_are_hopeless)
        return output

    @override
    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: Any) -> Any:
        # vLLM reports a step's tokens before it drafts the next ones. So the time since the last report covers the
        # drafting and the verification of this step's draft tokens.
        now = time.perf_counter()
        seconds = now - self._last_output_time
        self._last_output_time = now

        booking = booking_of(scheduler_output)
        if booking is not None:
            scheduler_output, accepted = self._multi_step.settle(scheduler_output, model_runner_output)
            if self._draft_lengths:
                self._draft_lengths.record(length=booking.draft_length, accepted=accepted, seconds=seconds)
        return super().update_from_output(scheduler_output, model_runner_output)

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """Choose how many tokens this step drafts for the next, before vLLM books them."""
        batch_size = len(scheduler_output.num_scheduled_tokens)
        if self._draft_lengths and batch_size:
            scheduler_output.num_spec_tokens_to_schedule = self._draft_lengths.choose(batch_size)
        super()._update_after_schedule(scheduler_output)

    @override
    def _clip_prefill_chunk_end(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        num_new_tokens = super()._clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens)
        return self._forks.clip_chunk(request, num_computed_tokens, num_new_tokens)

    @override
    def _min_in_flight_output_tokens(self, request: Request) -> int:
        if not self._multi_step.has_drafts_in_flight:
            # vLLM counts one token for each scheduler step. Without draft tokens, every placeholder becomes a token.
            return request.num_output_placeholders
        return super()._min_in_flight_output_tokens(request)

    def _queue_forks(self) -> list[Fork]:
        """Put the followers that are ready at the front of the waiting queue."""
        # Until this call, the prefix cache withholds the blocks that the last step computed.
        self.kv_cache_manager.new_step_starts()
        forks = self._forks.release()
        for fork in reversed(forks):
            self.waiting.prepend_request(fork.request)
        return forks

    def _add_block_copies(self, forks: list[Fork], output: SchedulerOutput) -> None:
        """Have the workers fill the blocks of the followers that were scheduled. The others will prefill."""
        copies = []
        for fork in forks:
            if fork.request.request_id in output.num_scheduled_tokens:
                copies += fork.block_copies
            else:
                self._forks.undo(fork)
        if copies:
            output.kv_cache_block_copies = (output.kv_cache_block_copies or []) + copies

    def _num_admissible(self) -> int:
        """Return how many of the requests that are not running have a free place in the batch."""
        return min(len(self.requests), self.max_num_running_reqs) - len(self.running)

    def _should_defer_prefills(self) -> bool:
        """Return whether new requests should wait for others, to be prefilled together.

        A step with a prefill takes several times as long as a decode step. Agents would bring one to every step.
        """
        num_admissible = self._num_admissible()
        if num_admissible <= 0:
            return False
        now = time.monotonic()
        are_enough = num_admissible >= MIN_PREFILL_SHARE * len(self.running)
        prefill_has_begun = any(request.is_prefill_chunk for request in self.running)
        if are_enough or prefill_has_begun:
            self._prefill_deadline = now
        else:
            self._prefill_deadline = min(self._prefill_deadline, now + MAX_PREFILL_WAIT)
        # While this is set, as it is whenever the batch was full, vLLM ignores `throttle_prefills`.
        self.prefill_capacity_bound = False
        return now < self._prefill_deadline


patches.check_overrides(RolloutScheduler, AsyncScheduler)
