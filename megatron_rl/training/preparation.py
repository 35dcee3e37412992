"""This module turns a step's samples into mini-batches, with only the forward passes that the loss needs."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.algorithms.loss_types import Loss, Needs
from megatron_rl.algorithms.samples import Sample
from megatron_rl.training import passes
from megatron_rl.training.batching import split_into_mini_batches
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.trainer import Trainer
from model_bridges.runtime import distributed


def prepare_mini_batches(
    trainer: Trainer, samples: Sequence[Sample], loss: Loss, *, updates: int, epochs: int, step: int
) -> list[MiniBatch]:
    """Return at most `updates` mini-batches, which can be trained on `epochs` times. This is collective."""
    mini_batches = [_pack(trainer, members, loss, step) for members in split_into_mini_batches(samples, updates)]
    if not mini_batches:
        return []
    needs = loss.needs
    _add_frozen_scores(trainer, mini_batches, needs)
    if needs.top_entropy_quantile < 1:
        _mark_high_entropy(trainer, mini_batches, needs.top_entropy_quantile)
    elif needs.old:
        # With one epoch, the first mini-batch gets its old log-probs from its own forward pass.
        need_old_logprobs = mini_batches[1:] if epochs == 1 else mini_batches
        for mini_batch in need_old_logprobs:
            mini_batch.old_logprobs = trainer.logprobs(mini_batch.micro_batches)
    return mini_batches


def _pack(trainer: Trainer, samples: list[Sample], loss: Loss, step: int) -> MiniBatch:
    """Pack one mini-batch. The policy skips the samples that have no gradient, but they count in the normaliser."""
    trained = [sample for sample in samples if _may_have_gradient(sample, loss)]
    # With nothing to learn from, one sample still measures the entropy and the gap to the engine.
    trained = trained or samples[:1]
    micro_batches = trainer.prepare(trained)

    trained_ids = {id(sample) for sample in trained}
    skipped = [sample for sample in samples if id(sample) not in trained_ids]
    if trainer.learning_heads and skipped:
        # Auxiliary heads learn from these too. Packed apart, they add exact zeros to the policy's gradient.
        micro_batches += trainer.prepare(skipped)
    return MiniBatch(
        loss=loss,
        normaliser=Normaliser.over(samples, trainer.config.algorithm.aggregation, trainer.config.norm_length),
        micro_batches=micro_batches,
        head_predictions=Counter({head.name: head.count_predictions(samples) for head in trainer.learning_heads}),
        step=step,
        prepared_at=trainer.optimizer.updates,
    )


def _may_have_gradient(sample: Sample, loss: Loss) -> bool:
    # A unit's samples are never left out, since the loss of one may depend on another.
    return loss.needs.every_sample or sample.unit is not None or bool(np.any(sample.advantage))


def _add_frozen_scores(trainer: Trainer, mini_batches: Sequence[MiniBatch], needs: Needs) -> None:
    """Add the reference's and the teacher's scores. Each model scores the whole step, so it is loaded only once."""
    batches = [batch for mini_batch in mini_batches for batch in mini_batch.micro_batches.batches]
    reference_logprobs = iter(trainer.reference_logprobs(batches) if needs.reference else ())
    teacher_scores = iter(trainer.teacher_scores(batches, needs.teacher_top_k) if needs.teacher else ())
    for mini_batch in mini_batches:
        count = len(mini_batch.micro_batches.batches)
        mini_batch.reference_logprobs = list(itertools.islice(reference_logprobs, count))
        mini_batch.teacher_scores = list(itertools.islice(teacher_scores, count))


def _mark_high_entropy(trainer: Trainer, mini_batches: Sequence[MiniBatch], share: float) -> None:
    """Mark the `share` of the step's tokens, over all ranks, that has the highest entropy under the current weights.

    The same forward pass gives the old log-probs. This is collective.
    """
    model = trainer.model
    entropies_by_mini_batch = []
    for mini_batch in mini_batches:
        batches = mini_batch.micro_batches.batches
        predictions = passes.predictions(model, batches, trainer.config.temperature)
        mini_batch.old_logprobs = [each.logprobs for each in predictions]
        entropies_by_mini_batch.append([each.entropy for each in predictions])

    entropies = list(itertools.chain(*entropies_by_mini_batch))
    local = {}
    if model.reports_predictions:
        local[distributed.rank()] = torch.cat(entropies).cpu().numpy()
    all_entropies = np.concatenate(list(distributed.gather_large(local).values()))
    threshold = float(np.quantile(all_entropies, 1 - share))
    for mini_batch, its_entropies in zip(mini_batches, entropies_by_mini_batch, strict=True):
        mini_batch.has_high_entropy = [entropy >= threshold for entropy in its_entropies]
