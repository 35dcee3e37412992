"""This module applies a `Loss` to the output head's predictions, usually log-probs, and sums what is logged."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.algorithms.loss_types import LossInputs, LossOutput, Predictions
from megatron_rl.algorithms.samples import Sample
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.readout import EVERY_ROW, Readout, upload_rollout_top
from model_bridges.errors import UserError
from model_bridges.model.layers.head import OutputHead
from model_bridges.runtime import distributed

SUMS = ("loss", "tokens", "entropy", "gap", "gap_tokens")
"""The sums over tokens that every loss has. A gap is the distance between the engine's log-prob and the trainer's."""


class LMLoss:
    """The `HeadLoss` of one pass over a mini-batch. `normaliser` replaces the mini-batch's own.

    Nothing here waits for the device until `reduce_metrics`, which comes after the pass.
    """

    def __init__(self, mini_batch: MiniBatch, normaliser: Normaliser | None = None) -> None:
        self._mini_batch = mini_batch
        self._loss = mini_batch.loss
        self._normaliser = normaliser or mini_batch.normaliser
        self._old_logprobs: dict[int, Tensor] = {}
        """`[predictions]`, by micro-batch."""
        self._metric_sums: dict[str, Tensor] = {}
        self._metric_weights: dict[str, Tensor | int] = {}
        self._failure: UserError | None = None
        self._is_finite: list[Tensor] = []
        """For each micro-batch, whether a user's loss gave finite values."""

    def __call__(self, index: int, head: OutputHead) -> tuple[Tensor, Tensor]:
        """Return a micro-batch's scalar to differentiate, and its `SUMS`."""
        inputs, weights, readout = self._inputs(index)
        precomputed = None
        if head.count and self._loss.needs_sequences(inputs):
            precomputed = self._on_whole_sequences(inputs, weights, readout, head.predictions(readout.others))
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=distributed.device())
        old_logprobs = torch.zeros(head.count, device=distributed.device())
        self._old_logprobs[index] = old_logprobs

        def record(rows: slice, chunk: LossInputs, policy: Predictions, output: LossOutput) -> Tensor:
            """Add a chunk to the sums, and return its weighted losses."""
            gap = chunk.log_mismatch(policy.logprobs).abs()
            has_gap = ~chunk.rollout_logprobs.isnan()
            weighted_losses = output.losses * weights[rows]
            columns = [weighted_losses, torch.ones_like(gap), policy.entropy, gap, has_gap]
            old_logprobs[rows] = chunk.old(policy.logprobs)
            sums.add_(torch.stack([column.detach().double() for column in columns]).sum(1))
            self._add_metrics(output)
            return weighted_losses

        def chunk_loss(rows: slice, *predictions: Tensor) -> Tensor:
            chunk = inputs[rows]
            policy = readout.predictions(rows, *predictions)
            if precomputed is None:
                return record(rows, chunk, policy, self._loss(chunk, policy)).sum()
            output, gradients = precomputed
            record(rows, chunk, policy, output[rows])
            # This sum is linear in the predictions, so its gradients are the ones that were precomputed.
            terms = [(values * gradient[rows]).sum() for values, gradient in zip(predictions, gradients, strict=True)]
            return torch.stack(terms).sum()

        return head.loss(chunk_loss, readout.others), sums

    def local_old_logprobs(self) -> Tensor | None:
        """Return the old log-probs of all micro-batches, `[predictions]`, or None before the last pipeline stage.

        The predictions of other context-parallel ranks are 0.
        """
        if not self._old_logprobs:
            return None
        return torch.cat([self._old_logprobs[index] for index in sorted(self._old_logprobs)])

    def reduce_metrics(self) -> tuple[Counter[str], Counter[str]]:
        """Return the weighted sum and the total weight of each of the loss's own metrics, over all ranks.

        This is collective. If the loss has failed on any rank, its error is raised on all of them.
        """
        if self._failure is None and self._is_finite and not torch.stack(self._is_finite).all():
            self._failure = UserError(
                f"{self._loss.author} gave a loss or a gradient that is not finite (NaN or infinite), so no update was "
                "made."
            )
        local_sums = {name: float(total) for name, total in self._metric_sums.items()}
        local_weights = {name: float(total) for name, total in self._metric_weights.items()}
        sums = Counter[str]()
        weights = Counter[str]()
        for failure, rank_sums, rank_weights in distributed.gather((self._failure, local_sums, local_weights)):
            if failure:
                raise failure
            sums.update(rank_sums)
            weights.update(rank_weights)
        return sums, weights

    def _add_metrics(self, output: LossOutput) -> None:
        weights = output.metric_weights
        for name, values in output.metrics.items():
            values = values.detach().double()
            total = values.sum() if weights is None else (values * weights).sum()
            total_weight = len(values) if weights is None else weights.sum()
            self._metric_sums[name] = total + self._metric_sums.get(name, 0)
            self._metric_weights[name] = total_weight + self._metric_weights.get(name, 0)

    def _on_whole_sequences(
        self, inputs: LossInputs, weights: Tensor, readout: Readout, predictions: list[Tensor]
    ) -> tuple[LossOutput, Sequence[Tensor]]:
        """Return the loss of a whole micro-batch, and its gradients with respect to the predictions.

        A user's mistake is kept for `reduce_metrics`. Raising it now would leave the other ranks waiting in the pass.
        """
        author = self._loss.author
        try:
            policy = readout.predictions(EVERY_ROW, *(values.requires_grad_() for values in predictions))
            output = self._loss(inputs, policy)
            gradients = torch.autograd.grad((output.losses * weights).sum(), predictions, materialize_grads=True)
        except (UserError, RuntimeError) as error:
            # A user's loss reports any error as the cause of a `UserError`. This one is not the loss's fault.
            for cause in (error, error.__cause__):
                if isinstance(cause, torch.OutOfMemoryError):
                    raise cause from None
            if isinstance(error, UserError):
                problem = str(error)
            elif author:
                problem = f"{author} has no gradient: {error}"
            else:
                raise
            self._failure = self._failure or UserError(problem)
            return LossOutput(torch.zeros_like(weights)), [torch.zeros_like(values) for values in predictions]
        if author:
            is_finite = torch.stack([values.isfinite().all() for values in (output.losses, *gradients)]).all()
            # If the model's own log-probs are not finite, the loss is not to blame.
            model_failed = ~predictions[0].isfinite().all()
            self._is_finite.append(is_finite | model_failed)
        return output, gradients

    def _inputs(self, index: int) -> tuple[LossInputs, Tensor, Readout]:
        """Return a micro-batch's inputs to the loss, each token's weight in the mini-batch's loss, and its readout."""
        mini_batch = self._mini_batch
        samples = mini_batch.micro_batches.batches[index].samples
        sample_weights = np.array([self._normaliser.weight(sample.trajectory) for sample in samples], dtype=np.float32)
        weights = np.repeat(
            sample_weights, np.array([sample.trajectory.sampled_tokens for sample in samples], np.int64)
        )

        def of_micro_batch[T](values: Sequence[T] | None) -> T | None:
            return values[index] if values else None

        needs = self._loss.needs
        teacher = of_micro_batch(mini_batch.teacher_scores)
        teacher_top_ids = teacher.top_ids if teacher and needs.teacher_top_k else None
        rollout_top_ids = None
        rollout_top_logprobs = None
        if needs.rollout_top_k:
            rollout_top_ids, rollout_top_logprobs = upload_rollout_top(samples, needs.rollout_top_k)
        inputs = replace(
            inputs_of(samples),
            old_logprobs=of_micro_batch(mini_batch.old_logprobs),
            reference_logprobs=of_micro_batch(mini_batch.reference_logprobs),
            teacher_logprobs=teacher.logprobs if teacher else None,
            teacher_top_logprobs=teacher.top_logprobs if teacher and needs.teacher_top_k else None,
            rollout_top_logprobs=rollout_top_logprobs,
            has_high_entropy=of_micro_batch(mini_batch.has_high_entropy),
            step=mini_batch.step,
        )
        readout = Readout(samples, teacher_top_ids=teacher_top_ids, rollout_top_ids=rollout_top_ids)
        return inputs, distributed.upload(weights), readout


def inputs_of(samples: Sequence[Sample]) -> LossInputs:
    """Return the inputs to a loss that a micro-batch's samples hold themselves, on this rank's device."""
    lengths = [sample.trajectory.sampled_tokens for sample in samples]
    sequence_ids = np.repeat(np.arange(len(samples)), lengths)
    advantages = np.zeros(len(sequence_ids), dtype=np.float32)
    rollout_logprobs = np.full(len(sequence_ids), np.nan, dtype=np.float32)
    for sample, end, length in zip(samples, np.cumsum(lengths), lengths, strict=True):
        trajectory = sample.trajectory
        rows = slice(end - length, end)
        advantages[rows] = sample.advantage
        if trajectory.logprobs is not None:
            rollout_logprobs[rows] = trajectory.logprobs[trajectory.loss_mask]

    unit_ids = None
    if samples and all(sample.unit is not None for sample in samples):
        index_of: dict[tuple[int, int | None], int] = {}
        indices = [index_of.setdefault((sample.group, sample.unit), len(index_of)) for sample in samples]
        unit_ids = distributed.upload(np.repeat(indices, lengths))
    return LossInputs(
        advantages=distributed.upload(advantages),
        sequence_ids=distributed.upload(sequence_ids),
        rollout_logprobs=distributed.upload(rollout_logprobs),
        unit_ids=unit_ids,
        old_values=_upload_joined([sample.values for sample in samples]),
        returns=_upload_joined([sample.returns for sample in samples]),
    )


def _upload_joined(arrays: Sequence[NDArray[np.float64] | None]) -> Tensor | None:
    """Return the samples' arrays end to end on this rank's device, or None unless each sample has one."""
    present = [array for array in arrays if array is not None]
    if not present or len(present) < len(arrays):
        return None
    return distributed.upload(np.concatenate(present, dtype=np.float32))
