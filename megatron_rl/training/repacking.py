"""This module cuts a prepared mini-batch into smaller micro-batches, after its own have run out of memory.

The mini-batch cannot simply be prepared again, since the weights that gave its old log-probs may be gone. Only pure
data parallelism needs this, so each rank does it alone, and nothing is padded.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from megatron_rl.config import TrainConfig
from megatron_rl.training import packing
from megatron_rl.training.batching import shortest_prefix
from megatron_rl.training.frozen import Scores
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.prefixes import find_trees
from model_bridges.runtime import distributed


class _Piece(NamedTuple):
    """One of the new micro-batches."""

    batch: PackedBatch
    source: int
    """The index of the micro-batch that it was cut from."""
    rows: Tensor | slice
    """Its predictions among those of that micro-batch."""


def with_smaller_micro_batches(mini_batch: MiniBatch, max_tokens: int, config: TrainConfig) -> MiniBatch:
    """Return the mini-batch with at most `max_tokens` tokens in each micro-batch that can be divided."""
    pieces = []
    for index, batch in enumerate(mini_batch.micro_batches.batches):
        if len(batch.tokens) <= max_tokens:
            pieces.append(_Piece(batch, index, slice(None)))
            continue
        samples = batch.samples_with_routes()
        for trees in packing.fill(find_trees(samples, shortest_prefix(config)), max_tokens):
            rows = packing.prediction_rows([sample for tree in trees for sample in tree.samples], among=samples)
            smaller = packing.pack(trees, multiple=1, replay_routes=config.replay_routes)
            pieces.append(_Piece(smaller, index, distributed.upload(rows)))

    def cut(by_micro_batch: Sequence[Tensor]) -> list[Tensor]:
        return [by_micro_batch[piece.source][piece.rows] for piece in pieces] if by_micro_batch else []

    teacher_fields = [cut(values) for values in zip(*mini_batch.teacher_scores, strict=True)]
    return replace(
        mini_batch,
        micro_batches=replace(mini_batch.micro_batches, batches=[piece.batch for piece in pieces]),
        old_logprobs=None if mini_batch.old_logprobs is None else cut(mini_batch.old_logprobs),
        reference_logprobs=cut(mini_batch.reference_logprobs),
        teacher_scores=[Scores(*fields) for fields in zip(*teacher_fields, strict=True)],
        has_high_entropy=cut(mini_batch.has_high_entropy),
    )
