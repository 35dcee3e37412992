"""This module lets the ranks agree that a pass ran out of memory on some of them, so that all can repeat it.

That is possible only where a pass needs no other rank, which is under pure data parallelism. Under any other layout,
the failed rank's peers are left inside a collective, and torch's own error goes up to `run/ending.py`.
"""

import gc
from collections.abc import Callable, Sequence

import torch

from megatron_rl.training.packing import PackedBatch
from model_bridges.errors import RunError
from model_bridges.model.layout import Layout
from model_bridges.runtime import distributed


class PassOutOfMemory(RunError):
    """A pass ran out of memory. All ranks raise this together, and no collective of the pass is missing on any."""

    tokens: int = 0
    """The tokens in the largest micro-batch of the ranks that failed."""


def run_or_fail_together[T](
    run_pass: Callable[[], T], layout: Layout, batches: Sequence[PackedBatch], catch_up: Callable[[], object] | None
) -> T:
    """Return `run_pass()`, or raise `PassOutOfMemory` on all ranks if it runs out of memory on any. This is collective.

    A rank that has failed first calls `catch_up`, to start any collectives that the others start during their pass.
    """
    if layout.model_ranks > 1 or layout.ep > 1:
        return run_pass()

    results = []
    failed_tokens = 0
    try:
        results.append(run_pass())
    except torch.OutOfMemoryError:
        failed_tokens = max(len(batch.tokens) for batch in batches)
    if failed_tokens:
        # The error's traceback held the pass's activations until here.
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
        if catch_up:
            catch_up()

    by_rank = distributed.gather(failed_tokens)
    tokens = max(by_rank)
    if not tokens:
        return results[0]
    error = PassOutOfMemory(
        f"Rank {by_rank.index(tokens)} ran out of GPU memory, with micro-batches of up to {tokens:,} tokens."
    )
    error.tokens = tokens
    raise error
