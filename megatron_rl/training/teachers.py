"""This module has each sample scored by the teacher of its data set."""

from collections.abc import Mapping, Sequence

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config import TrainConfig
from megatron_rl.training import packing
from megatron_rl.training.batching import shortest_prefix
from megatron_rl.training.frozen import Scorer, Scores
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.prefixes import find_trees
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import ShardedModel
from model_bridges.runtime import distributed

IMPOSSIBLE = -1e4
"""A finite log-prob whose probability is exactly 0."""


class Teachers:
    """A `Scorer` that passes each sample to its data set's teacher.

    `by_set` has the teachers by data set. The one under the empty name teaches the sets that have none.
    """

    def __init__(self, by_set: Mapping[str, Scorer], policy: ShardedModel, config: TrainConfig) -> None:
        self._by_set = by_set
        self._policy = policy
        self._config = config

    def score(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        """Return each micro-batch's scores on the last pipeline stage. This is collective."""
        teachers = list(dict.fromkeys(self._by_set.values()))
        if len(teachers) == 1:
            scores = teachers[0].score(batches, top_k)
        else:
            scores = self._score_separately(teachers, batches, top_k)
        for batch_scores in scores:
            # A larger model's embedding may have more padding rows, which stand for no token.
            is_padding = batch_scores.top_ids >= self._policy.architecture.vocab
            batch_scores.top_logprobs.masked_fill_(is_padding, IMPOSSIBLE)
        return scores

    def _score_separately(self, teachers: Sequence[Scorer], batches: Sequence[PackedBatch], top_k: int) -> list[Scores]:
        """Give each teacher micro-batches that hold only its own samples, and merge their scores."""
        merged = []
        if self._policy.stages[-1].post_process:
            merged = [Scores.zeros(len(batch.targets), top_k, distributed.device()) for batch in batches]
        for teacher in teachers:
            parts = [self._repack_for(teacher, batch) for batch in batches]
            for index, part_scores in enumerate(teacher.score(parts, top_k)):
                rows = distributed.upload(packing.prediction_rows(parts[index].samples, among=batches[index].samples))
                for values, part_values in zip(merged[index], part_scores, strict=True):
                    values[rows] = part_values
        return merged

    def _repack_for(self, teacher: Scorer, batch: PackedBatch) -> PackedBatch:
        samples = [sample for sample in batch.samples if self._teacher_of(sample) is teacher]
        return pack_for_teacher(samples, self._policy.layout, self._config)

    def _teacher_of(self, sample: Sample) -> Scorer:
        return self._by_set.get(sample.data_set) or self._by_set[""]


def pack_for_teacher(samples: Sequence[Sample], layout: Layout, config: TrainConfig) -> PackedBatch:
    """Pack samples into one micro-batch, without their expert routes."""
    trees = find_trees(samples, shortest_prefix(config))
    return packing.pack(trees, multiple=layout.tp * layout.cp)
