"""Our subclass of vLLM's scheduler. It batches prefills, forks prompts, and books multi-step decoding or drafts."""

import copy
import math
import time
from typing import Any, override

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from megatron_rl.engines.draft_lengths import DraftLengths
from megatron_rl.engines.vllm import patches
from megatron_rl.engines.vllm.prompt_forks import Fork, PromptForks
from megatron_rl.engines.vllm.settings import Settings

MAX_DECODE_STEPS = 8
"""The most decode steps in one scheduler step. A new request waits for up to two scheduler steps."""
MIN_PREFILL_SHARE = 1 / 8
"""Waiting requests are prefilled once they are this share of the running ones."""
MAX_PREFILL_WAIT = 0.25
"""Fewer waiting requests are prefilled after this many seconds."""


def num_decode_steps(output: SchedulerOutput) -> int:
    """Return how many decode steps the model runner must take for this scheduler step."""
    return getattr(output, "num_decode_steps", 1)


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
        self._max_multi_step_batch = 0
        self._draft_lengths: DraftLengths | None = None
        if Settings.read(self.vllm_config).adaptive_drafts:
            self._draft_lengths = DraftLengths(self.num_spec_tokens)
        self._last_output_time = time.perf_counter()
        self._has_drafts_in_flight = False
        """Whether the last scheduled step verifies draft tokens. Its requests' lengths are unknown until it ends."""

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

    def enable_multi_step(self, max_batch: int) -> None:
        """Book several decode steps for batches of up to `max_batch` requests. The workers must be able to run them."""
        self._max_multi_step_batch = max_batch
        # vLLM then allocates the cache blocks for the further steps.
        self.num_lookahead_tokens = max(self.num_lookahead_tokens, MAX_DECODE_STEPS - 1)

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
        self._book_decode_steps(output)
        self._has_drafts_in_flight = bool(output.scheduled_spec_decode_tokens)
        return output

    @override
    def update_from_output(self, scheduler_output: SchedulerOutput, model_runner_output: Any) -> Any:
        if self._draft_lengths:
            self._record_step(self._draft_lengths, scheduler_output, model_runner_output.sampled_token_ids)
        steps = num_decode_steps(scheduler_output)
        if steps > 1:
            # vLLM settles its counts of in-flight tokens by what was scheduled. It drops tokens after a stop by itself.
            scheduler_output = copy.copy(scheduler_output)
            scheduler_output.num_scheduled_tokens = dict.fromkeys(scheduler_output.num_scheduled_tokens, steps)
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
        if self._max_multi_step_batch and not self._has_drafts_in_flight:
            # vLLM counts one token for each scheduler step. Without draft tokens, every placeholder becomes a token.
            return request.num_output_placeholders
        return super()._min_in_flight_output_tokens(request)

    def _record_step(self, draft_lengths: DraftLengths, step: SchedulerOutput, sampled: list[list[int]]) -> None:
        """Record a step's time and accepted draft tokens, if all of its requests decoded with one draft length.

        vLLM reports a step's tokens before it drafts the next ones. So the time since the last report covers the
        drafting and the verification of this step's draft tokens.
        """
        now = time.perf_counter()
        seconds = now - self._last_output_time
        self._last_output_time = now

        token_counts = set(step.num_scheduled_tokens.values())
        if len(token_counts) != 1 or step.scheduled_new_reqs or not all(sampled):
            return
        length = token_counts.pop() - 1
        is_prefill = length > 0 and len(step.scheduled_spec_decode_tokens) < len(sampled)
        if is_prefill:
            return
        steps = num_decode_steps(step)
        accepted = [len(tokens) - steps for tokens in sampled]
        for _ in range(steps):
            draft_lengths.record(length=length, accepted=accepted, seconds=seconds / steps)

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

    def _book_decode_steps(self, output: SchedulerOutput) -> None:
        """Extend a step in which every request decodes one token to several decode steps."""
        batch_size = len(output.num_scheduled_tokens)
        if not 0 < batch_size <= self._max_multi_step_batch:
            return
        if output.total_num_scheduled_tokens > batch_size or output.scheduled_new_reqs or self._needs_drafter(output):
            return
        requests = [self.requests[request_id] for request_id in output.num_scheduled_tokens]
        for request in requests:
            if request.is_prefill_chunk or request.num_computed_tokens <= request.num_prompt_tokens:
                return

        steps = self._count_decode_steps(requests)
        output.num_decode_steps = steps
        # vLLM has booked the first step.
        for request in requests:
            request.num_computed_tokens += steps - 1
            request.num_in_flight_tokens += steps - 1
            request.num_output_placeholders += steps - 1

    def _needs_drafter(self, output: SchedulerOutput) -> bool:
        """Return whether the draft model must see every token of this step.

        With multi-step decoding it sees only the last. Its cache then has gaps, which make its later drafts worse. That
        is no loss only where they are hopeless already.
        """
        if self._draft_lengths is None:
            return self.num_spec_tokens > 0
        is_drafting = self._has_drafts_in_flight or output.num_spec_tokens_to_schedule > 0
        return is_drafting or not self._draft_lengths.are_hopeless

    def _count_decode_steps(self, requests: list[Request]) -> int:
        """Return how many decode steps all of these requests can take, and at least one of them needs."""
        positions = [request.num_computed_tokens - 1 for request in requests]
        last_positions = [request.num_prompt_tokens + request.max_tokens - 2 for request in requests]
        steps_needed = 1 + max(last - position for last, position in zip(last_positions, positions, strict=True))
        steps_to_max_length = self.max_model_len - 1 - max(positions)
        steps = min(MAX_DECODE_STEPS, steps_needed, steps_to_max_length)
        if self.need_mamba_block_aligned_split:
            # For the prefix cache, a recurrent state moves to a new block at each boundary. That takes the scheduler.
            block_size = self.cache_config.mamba_block_size
            steps = min(steps, *(block_size - position % block_size for position in positions))
        return max(1, steps)


patches.check_overrides(RolloutScheduler, AsyncScheduler)
