"""This module measures how many of the MTP layer's drafts are accepted, and warns when that collapses."""

import logging
from collections import Counter

from megatron_rl.records import Generation
from megatron_rl.utils.warn_once import WarnOnce
from model_bridges.runtime import distributed

LEAST_RATE = 0.1
LEAST_SHARE_OF_BEST = 0.5
"""The run warns when the acceptance rate falls below `LEAST_RATE`, or below this share of that in its best step."""
logger = logging.getLogger(__name__)


class Acceptance:
    """Counts tokens, decode steps and draft tokens under speculative decoding."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._best_rate = 0.0
        self._warn_once = WarnOnce(logger)

    def count(self, generation: Generation) -> None:
        # The first token comes from the prefill, for which nothing is drafted.
        decoded_tokens = len(generation.token_ids) - 1
        tokens_of_draft_steps = generation.draft_steps + generation.accepted
        plain_steps = max(0, decoded_tokens - tokens_of_draft_steps)
        self._counts.update(
            tokens=tokens_of_draft_steps + plain_steps,
            decode_steps=generation.draft_steps + plain_steps,
            drafted=generation.drafted,
            accepted=generation.accepted,
        )

    def reduce_and_reset(self) -> dict[str, float]:
        """Return the metrics over all ranks since the last call. This is collective."""
        counts = sum(distributed.gather(self._counts), Counter[str]())
        self._counts = Counter[str]()
        metrics = {}
        if counts["decode_steps"]:
            metrics["draft_tokens_per_pass"] = counts["tokens"] / counts["decode_steps"]
        if counts["drafted"]:
            rate = counts["accepted"] / counts["drafted"]
            metrics["draft_acceptance_rate"] = rate
            self._warn_if_low(rate)
        return metrics

    def _warn_if_low(self, rate: float) -> None:
        self._best_rate = max(self._best_rate, rate)
        if rate < max(LEAST_RATE, LEAST_SHARE_OF_BEST * self._best_rate):
            self._warn_once(
                "Only %.0f%% of the draft tokens are accepted (at best %.0f%% in this run), so they hardly speed "
                "sampling up. If that lasts, set train.mtp_weight=0.1 and raise optimizer.mtp_lr.",
                100 * rate,
                100 * self._best_rate,
            )
