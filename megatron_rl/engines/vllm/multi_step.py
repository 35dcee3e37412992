"""The scheduler's side of multi-step decoding, in which one scheduler step is several decode steps.

vLLM schedules one decode step. `MultiStep.book` adds further ones to it, and `settle` makes their output look like that
of one long step. `RolloutModelRunner` takes the steps.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.request import Request

MAX_DECODE_STEPS = 8
"""The most decode steps in one scheduler step. A new request waits for up to two scheduler steps."""
QUIET_STEPS = 4
"""After so many scheduler steps without a prefill, those without draft tokens may take twice as many decode steps."""
REJECTED = -1
"""The runner puts this in place of the tokens that a decode step did not yield."""


@dataclass(frozen=True, kw_only=True)
class Booking:
    """The decode steps of one scheduler step, in which every request decodes with the same number of draft tokens."""

    steps: int
    draft_length: int
    runs_drafter: bool
    """Whether the draft model runs between the steps. It always runs after the last."""

    @property
    def query_length(self) -> int:
        """The tokens that one decode step reads for each request, which is also the most that it can yield."""
        return self.draft_length + 1


def lookahead_tokens(longest_draft: int) -> int:
    """Return the most tokens that the further decode steps of a scheduler step can add to a request."""
    return max(2 * MAX_DECODE_STEPS - 1, (MAX_DECODE_STEPS - 1) * (1 + longest_draft))


def booking_of(output: SchedulerOutput) -> Booking | None:
    """Return a scheduler step's booking, or None if it has prefills or several draft lengths."""
    return getattr(output, "booking", None)


class MultiStep:
    """Books several decode steps for a scheduler step, where all of its requests can take them."""

    def __init__(self, requests: Mapping[str, Request], *, max_model_len: int, state_block_size: int | None) -> None:
        """Create the bookkeeper for a scheduler's `requests`. It books single steps until `max_batches` is set.

        Args:
            requests: The scheduler's own dictionary.
            max_model_len: The most tokens in a sequence.
            state_block_size: With the prefix cache, a recurrent state moves to a new block after so many tokens.
        """
        self._requests = requests
        self._max_model_len = max_model_len
        self._state_block_size = state_block_size
        self.max_batches: Sequence[int] = ()
        """For each draft length, the largest batch that the workers can take several decode steps for."""
        self.has_drafts_in_flight = False
        """Whether the last scheduled step verifies draft tokens. Its requests' lengths are unknown until it ends."""
        self._prefilled: set[str] = set()
        """The requests of the last scheduled step that have no prefill left."""
        self._steps_without_prefill = 0

    def book(self, output: SchedulerOutput, *, drafts_are_hopeless: bool) -> None:
        """Add a `Booking` to a step that vLLM has just scheduled, and count its further tokens as in flight."""
        requests = [self._requests[request_id] for request_id in output.num_scheduled_tokens]
        query_lengths = set(output.num_scheduled_tokens.values())
        only_decodes = not output.scheduled_new_reqs and self._prefilled.issuperset(output.num_scheduled_tokens)
        self._steps_without_prefill = self._steps_without_prefill + 1 if only_decodes else 0
        if only_decodes and len(query_lengths) == 1:
            query_length = query_lengths.pop()
            steps = self._count_steps(requests, query_length)
            # The draft model's cache has no entries for the tokens that it skips, which would spoil good drafts.
            runs_drafter = query_length > 1 or not drafts_are_hopeless
            output.booking = Booking(steps=steps, draft_length=query_length - 1, runs_drafter=runs_drafter)
            further_tokens = (steps - 1) * query_length
            for request in requests:
                request.num_computed_tokens += further_tokens
                request.num_in_flight_tokens += further_tokens
                request.num_output_placeholders += further_tokens

        self._prefilled = {request.request_id for request in requests if not request.is_prefill_chunk}
        self.has_drafts_in_flight = bool(output.scheduled_spec_decode_tokens)

    def settle(self, output: SchedulerOutput, result: ModelRunnerOutput) -> tuple[SchedulerOutput, NDArray[np.int64]]:
        """Prepare a booked step's result for vLLM's `update_from_output`.

        Returns:
            The scheduler output to pass on, and the number of accepted draft tokens as `[requests, steps]`.
        """
        booking = booking_of(output)
        assert booking is not None
        if booking.steps == 1:
            return output, np.array([[len(tokens) - 1] for tokens in result.sampled_token_ids])

        # vLLM settles its counts of in-flight tokens by what was scheduled. It drops tokens after a stop by itself.
        settled = copy.copy(output)
        settled.num_scheduled_tokens = dict.fromkeys(output.num_scheduled_tokens, booking.steps * booking.query_length)
        settled.scheduled_spec_decode_tokens = {}
        if not booking.draft_length:
            return settled, np.zeros((len(result.req_ids), booking.steps), np.int64)

        is_kept = _drop_rejected(result)
        accepted = is_kept.reshape(-1, booking.steps, booking.query_length).sum(2) - 1
        for request_id, counts in zip(result.req_ids, accepted.tolist(), strict=True):
            request = self._requests.get(request_id)
            if request is not None:
                _count_drafts(request, counts, booking.draft_length)
        return settled, accepted

    def _count_steps(self, requests: Sequence[Request], query_length: int) -> int:
        """Return how many decode steps all of these requests can take, and at least one of them needs."""
        draft_length = query_length - 1
        if draft_length >= len(self.max_batches) or len(requests) > self.max_batches[draft_length]:
            return 1
        # These are the positions of the first step's first tokens, if all drafts in flight are accepted.
        positions = [request.num_computed_tokens - query_length for request in requests]
        last_positions = [request.num_prompt_tokens + request.max_tokens - 2 for request in requests]
        tokens_needed = 1 + max(last - position for last, position in zip(last_positions, positions, strict=True))
        # After the last step, the draft model writes to the cache too.
        longest_draft = len(self.max_batches) - 1
        room = self._max_model_len - 1 - longest_draft - max(positions)
        if self._state_block_size:
            room = min(room, *(self._room_in_state_block(request, query_length) for request in requests))
        is_quiet = self._steps_without_prefill > QUIET_STEPS and not draft_length
        max_steps = 2 * MAX_DECODE_STEPS if is_quiet else MAX_DECODE_STEPS
        return max(1, min(max_steps, math.ceil(tokens_needed / query_length), room // query_length))

    def _room_in_state_block(self, request: Request, query_length: int) -> int:
        """Return how many tokens surely fit before the request's state must move. Only the scheduler can move it."""
        assert self._state_block_size
        highest_position = request.num_computed_tokens - query_length
        unverified_tokens = request.num_output_placeholders - query_length if self.has_drafts_in_flight else 0
        lowest_position = highest_position - unverified_tokens
        block_end = (lowest_position // self._state_block_size + 1) * self._state_block_size
        return block_end - highest_position


def _drop_rejected(result: ModelRunnerOutput) -> NDArray[np.bool_]:
    """Remove each `REJECTED` and its log-probs from `result`. Return which of its `[requests, tokens]` were kept."""
    tokens = np.array(result.sampled_token_ids)
    is_kept = tokens != REJECTED
    result.sampled_token_ids = [row[keep].tolist() for row, keep in zip(tokens, is_kept, strict=True)]
    rows = is_kept.ravel()
    result.logprobs = LogprobsLists(
        logprob_token_ids=result.logprobs.logprob_token_ids[rows],
        logprobs=result.logprobs.logprobs[rows],
        sampled_token_ranks=result.logprobs.sampled_token_ranks[rows],
        cu_num_generated_tokens=[0, *is_kept.sum(1).cumsum().tolist()],
    )
    return is_kept


def _count_drafts(request: Request, accepted: Sequence[int], draft_length: int) -> None:
    """Take the rejected draft tokens of several decode steps off a request's counts, as vLLM does for one step."""
    if request.spec_decode_metrics is not None:
        for count in accepted:
            request.spec_decode_metrics.observe(draft_length, num_accepted=count, num_verified_tokens=draft_length)
    was_preempted = request.num_stale_output_tokens > 0
    if not was_preempted:
        rejected = len(accepted) * draft_length - sum(accepted)
        request.num_computed_tokens -= rejected
        request.num_output_placeholders -= rejected
