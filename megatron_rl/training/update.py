"""`Update` does the training work of one step: it prepares mini-batches, takes gradients and updates the weights."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.algorithms.loss_types import Loss
from megatron_rl.algorithms.samples import Sample
from megatron_rl.planning import costs
from megatron_rl.records import Trajectory
from megatron_rl.training import mismatch
from megatron_rl.training.heads.lm import SUMS, LMLoss
from megatron_rl.training.logprob_gaps import GapMeter
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.optim.groups import POLICY
from megatron_rl.training.packing import PackedBatch
from megatron_rl.training.preparation import prepare_mini_batches
from megatron_rl.training.readout import has_rollout_top
from megatron_rl.training.repacking import with_smaller_micro_batches
from megatron_rl.training.trainer import Trainer
from megatron_rl.utils.clock import Stopwatch
from model_bridges.errors import RunError, UserError
from model_bridges.runtime import distributed

type Metrics = dict[str, float | None]


class _Pass(NamedTuple):
    """The forward and backward passes over one mini-batch."""

    batches: list[PackedBatch]
    lm_loss: LMLoss
    totals: list[float]
    """The language-model head's `SUMS`, and then each head's loss."""


class Update:
    """The optimizer updates of one step, with their metrics. All methods are collective, with the same samples.

    `forward_backward` accumulates gradients. However the samples were divided between its calls, `step` then makes the
    update of one mini-batch of them all.

    `reduce` stops the run if an engine's log-probs are not the trainer's (see `mismatch.py`). It compares the trained
    tokens and the `probes`. Given the `version` of the current weights, it leaves out the tokens of older weights.
    """

    def __init__(
        self,
        trainer: Trainer,
        version: int | None = None,
        *,
        step: int = 1,
        gap_history: Sequence[mismatch.Baseline] = (),
    ) -> None:
        self._trainer = trainer
        self._version = version
        self._step = step
        self._gap_history = gap_history
        self._updates_at_start = trainer.optimizer.updates
        """While the optimizer has made this many updates, the trainer's weights are those that the engines have."""
        self.gaps = GapMeter(version)
        self.probes: Sequence[Trajectory] = ()
        """Trajectories that the next `prepare` measures for the mismatch check. They are not trained on."""

        self._accumulated: list[MiniBatch] = []
        """The mini-batches whose gradients have been added, and not yet reduced."""
        self._complete = 0
        """For how many of them the buffers hold exactly the gradients. A pass that breaks off leaves it at 0."""
        self._accumulated_loss = 0.0
        self._gradient_norms: dict[str, float] = {}
        """By parameter group, from `reduce` until `step`."""

        self._stopwatch = Stopwatch()
        self._sums = Counter[str]()
        self._loss_metric_sums = Counter[str]()
        self._loss_metric_weights = Counter[str]()

    @property
    def has_gradients(self) -> bool:
        """Whether there are gradients that `step` has not applied yet."""
        return bool(self._accumulated or self._gradient_norms)

    def prepare(self, samples: Sequence[Sample], loss: Loss, updates: int = 1, epochs: int = 1) -> list[MiniBatch]:
        """Return a mini-batch for each of `updates`, `epochs` times over. Without samples there is none."""
        # These are logged even if no token gives them a value.
        self._loss_metric_sums.update(dict.fromkeys(loss.metrics, 0))
        if loss.needs.rollout and any(sample.trajectory.logprobs is None for sample in samples):
            raise UserError("The loss needs the engine's log-probs, and a trajectory has none. Give it `logprobs`.")
        if loss.needs.rollout_top_k and not all(has_rollout_top(sample.trajectory) for sample in samples):
            raise UserError(
                "algorithm.correction=score_centering needs the engine's likeliest tokens, and a trajectory has none. "
                "Train on what `run.sample` returns, or choose another correction."
            )

        def forward_passes() -> list[MiniBatch]:
            self._measure_probes()
            return prepare_mini_batches(self._trainer, samples, loss, updates=updates, epochs=epochs, step=self._step)

        with self._stopwatch.running():
            mini_batches = self._trainer.limits.repeat_until_it_fits(forward_passes, has_backward=False)
        return mini_batches * epochs

    def forward_backward(self, mini_batch: MiniBatch, is_last: bool = False) -> None:
        """Add the mini-batch's gradients.

        `is_last` promises that `reduce` comes next, so that the reduction can begin during this pass. If the pass
        runs out of memory, it is repeated with less, and so are those of the mini-batches that were added before it.
        """
        # Later weights differ from the engines' by design, so their log-probs are not compared.
        measures_gaps = self._updates_before_old_logprobs(mini_batch) == self._updates_at_start
        self._accumulated.append(mini_batch)
        with self._stopwatch.running():
            add_gradients = functools.partial(self._add_missing_gradients, is_last=is_last)
            batches, lm_loss, totals = self._trainer.limits.repeat_until_it_fits(add_gradients, has_backward=True)
            metric_sums, metric_weights = lm_loss.reduce_metrics()
            if measures_gaps:
                self._measure_gaps(batches, self._sum_over_cp(lm_loss.local_old_logprobs()))

        self._loss_metric_sums.update(metric_sums)
        self._loss_metric_weights.update(metric_weights)
        self._add_totals(mini_batch, totals, with_gaps=measures_gaps)

    def reduce(self) -> None:
        """Reduce the accumulated gradients, and check them. An error from here leaves the weights as they were."""
        if not self._accumulated:
            return
        if self._complete < len(self._accumulated):
            raise RunError("A backward pass did not finish, so the gradients are incomplete and no update is made.")
        trainer = self._trainer
        mini_batches = self._accumulated
        self._accumulated = []
        self._complete = 0

        first = mini_batches[0]
        factors = {POLICY: first.normaliser.count / sum(each.normaliser.count for each in mini_batches)}
        trained_heads = []
        for head in trainer.learning_heads:
            predictions = sum(each.head_predictions[head.name] for each in mini_batches)
            factors[head.name] = max(1, first.head_predictions[head.name]) / max(1, predictions)
            if predictions:
                trained_heads.append(head.name)
        with self._stopwatch.running():
            norm = trainer.optimizer.reduce_gradients(factors)
            head_norms = {name: trainer.optimizer.gradient_norm(name) for name in trained_heads}
        self._gradient_norms = {POLICY: norm, **head_norms}

        self._sums.update({"updates": 1, "loss": factors[POLICY] * self._accumulated_loss, "grad_norm": norm})
        self._accumulated_loss = 0.0
        trainer.check_skipped_updates(norm)
        mismatch.check(self.gaps.by_engine, self._gap_history, trainer.config.max_logprob_gap)

    def step(self, lr: float) -> None:
        """Update the weights with the accumulated gradients. Without any, nothing happens."""
        self.reduce()
        gradient_norms = self._gradient_norms
        self._gradient_norms = {}
        if not gradient_norms:
            return
        with self._stopwatch.running():
            has_updated = self._trainer.step(lr, gradient_norms)
        if not has_updated:
            self._sums["skipped"] += 1

    def metrics(self) -> Metrics:
        """Return the metrics of the updates so far."""
        sums = self._sums
        sums.update({"seconds": self._stopwatch.read_and_reset()})
        updates = max(1, sums["updates"])
        metrics: Metrics = {
            "loss": sums["loss"] / updates,
            "grad_norm": sums["grad_norm"] / updates,
            "entropy": _mean(sums["entropy"], sums["tokens"]),
            **self.gaps.metrics(),
        }
        if self._version is not None:
            metrics["logprob_gap_stale"] = _mean(sums["gap"], sums["gap_tokens"])
        for name, total in self._loss_metric_sums.items():
            metrics[name] = _mean(total, self._loss_metric_weights[name])
        for head in self._trainer.heads:
            metrics[f"{head.name}_loss"] = _mean(sums[f"{head.name}_loss"], sums[f"{head.name}_predictions"])

        seconds = sums["seconds"]
        peak_flops = costs.peak_flops(self._trainer.model.dtype) * distributed.size()
        metrics["skipped_updates"] = sums["skipped"]
        metrics["tokens_computed"] = sums["tokens_computed"]
        metrics["time_train"] = seconds
        metrics["mfu"] = sums["flops"] / seconds / peak_flops if seconds else 0.0
        return metrics

    def _add_missing_gradients(self, *, is_last: bool) -> _Pass:
        """Add the gradients of the newest mini-batch, and first those of any earlier ones that have been lost."""
        *earlier, newest = self._accumulated[self._complete :]
        if not self._complete:
            self._trainer.optimizer.zero_gradients()
        self._complete = 0
        for mini_batch in earlier:
            self._add_gradients(mini_batch, is_last=False)
        result = self._add_gradients(newest, is_last=is_last)
        self._complete = len(self._accumulated)
        return result

    def _add_gradients(self, mini_batch: MiniBatch, *, is_last: bool) -> _Pass:
        trainer = self._trainer
        max_tokens = trainer.limits.micro_batch_tokens
        if max_tokens < trainer.config.train.micro_batch_tokens:
            # The limit may have been lowered since the mini-batch was packed.
            mini_batch = with_smaller_micro_batches(mini_batch, max_tokens, trainer.config.train)
        batches = mini_batch.micro_batches.batches
        if is_last:
            trainer.optimizer.reduce_after(len(batches))

        # The total number of tokens is not known yet. So all gradients are normalised like those of the first
        # mini-batch, and `reduce` rescales them.
        first = self._accumulated[0]
        lm_loss = LMLoss(mini_batch, first.normaliser)
        head_losses = [
            head.loss_for(trainer.model, batches, scale=head.weight / max(1, first.head_predictions[head.name]))
            for head in trainer.learning_heads
        ]
        return _Pass(batches, lm_loss, trainer.accumulate(mini_batch.micro_batches, lm_loss, head_losses))

    def _updates_before_old_logprobs(self, mini_batch: MiniBatch) -> int:
        """Return how many updates the weights had had when they gave the mini-batch's old log-probs."""
        if mini_batch.old_logprobs is not None:
            return mini_batch.prepared_at
        updates = self._trainer.optimizer.updates
        if mini_batch.loss.needs.old and updates != mini_batch.prepared_at:
            raise UserError(
                "This mini-batch has no old log-probs, and the weights have changed since it was prepared. To train "
                "on samples more than once, pass `epochs` to `prepare`."
            )
        return updates

    def _add_totals(self, mini_batch: MiniBatch, totals: Sequence[float], *, with_gaps: bool) -> None:
        """Add one pass to the metrics. `totals` has the language-model head's `SUMS`, and then each head's loss."""
        names = [*SUMS, *(f"{head.name}_loss" for head in self._trainer.learning_heads)]
        sums = dict(zip(names, totals, strict=True))
        if not math.isfinite(sums["entropy"]):
            raise RunError(_explain_non_finite_predictions(self._trainer.optimizer.updates))
        if not with_gaps:
            del sums["gap"], sums["gap_tokens"]
        self._accumulated_loss += sums.pop("loss")
        for name, predictions in mini_batch.head_predictions.items():
            sums[f"{name}_predictions"] = predictions
        sums["tokens_computed"] = mini_batch.micro_batches.tokens
        sums["flops"] = mini_batch.micro_batches.flops
        self._sums.update(sums)

    def _measure_probes(self) -> None:
        samples = [Sample.of(trajectory) for trajectory in self.probes]
        if samples and self._trainer.optimizer.updates == self._updates_at_start:
            micro_batches = self._trainer.prepare(samples)
            logprobs = self._trainer.logprobs(micro_batches)
            self._measure_gaps(micro_batches.batches, torch.cat(logprobs) if logprobs else None)
        self.probes = ()

    def _sum_over_cp(self, values: Tensor | None) -> Tensor | None:
        """Sum a last stage's `values` over the context-parallel ranks, in place."""
        group = self._trainer.model.groups.cp
        if values is not None and group.size() > 1:
            dist.all_reduce(values, group=group)
        return values

    def _measure_gaps(self, batches: Sequence[PackedBatch], logprobs: Tensor | None) -> None:
        """Compare the engines' log-probs with the trainer's `logprobs`, which are None before the last stage."""
        if logprobs is not None and self._trainer.model.reports_predictions:
            trajectories = [sample.trajectory for batch in batches for sample in batch.samples]
            self.gaps.add(trajectories, logprobs.cpu().numpy())
        self.gaps.all_reduce()


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None


def _explain_non_finite_predictions(updates: int) -> str:
    """Return the error for a forward pass with NaN or infinite outputs. Skipping the update would not change those."""
    problem = "The model's predictions are not finite, so no update was made."
    if not updates:
        return f"{problem} Its weights or a kernel are at fault: run `doctor` and `verify`."
    return (
        f"{problem} The weights have diverged after {updates} update(s), and a checkpoint of them would fail alike. "
        "Lower optimizer.lr, and start from an earlier checkpoint in another output_dir."
    )
