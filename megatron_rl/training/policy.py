"""One step of GRPO: the passes that its loss needs, and no others."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megatron_rl.algorithms import loss as grpo
from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.config import Config
from megatron_rl.planning import costs
from megatron_rl.records import Sample, Trajectory
from megatron_rl.training.batching import MicroBatches, mini_batches
from megatron_rl.training.trainer import Trainer
from model_bridges.errors import RunError
from model_bridges.model.layers.head import Head
from model_bridges.runtime import distributed


@dataclass
class MiniBatch:
    config: Config
    normaliser: Normaliser
    work: MicroBatches
    version: int | None = None
    """Of the weights before this step, where tokens may be from older ones."""
    old: list[Tensor] = field(default_factory=list)
    reference: list[Tensor] = field(default_factory=list)
    """Log-probs for each micro-batch, where they are needed."""

    def finish(self, index: int, head: Head) -> tuple[Tensor, Tensor]:
        tokens = self._tokens(index)
        if grpo.needs_sequences(self.config.algorithm, tokens):
            tokens = grpo.with_sequences(tokens, head.logprobs())
        sums = torch.zeros(len(grpo.Sums._fields), dtype=torch.float64, device=distributed.device())

        def token_loss(rows: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            loss, part = grpo.loss(self.config.algorithm, tokens[rows], logprobs, entropy)
            sums.add_(part)
            return loss

        return head.loss(token_loss), sums

    def _tokens(self, index: int) -> grpo.LossInputs:
        samples = self.work.batches[index].samples
        lengths = [sample.trajectory.sampled_tokens for sample in samples]
        sequence = np.repeat(np.arange(len(samples)), lengths)
        engine = np.full(len(sequence), np.nan, dtype=np.float32)
        fresh = np.ones(len(sequence), dtype=np.bool_)
        for own, end, length in zip((s.trajectory for s in samples), np.cumsum(lengths), lengths, strict=True):
            if own.logprobs is not None:
                engine[end - length : end] = own.logprobs[own.loss_mask]
            if own.versions is not None and self.version is not None:
                fresh[end - length : end] = own.versions[own.loss_mask] == self.version
        return grpo.LossInputs(
            advantage=distributed.upload(
                np.array([sample.advantage for sample in samples], dtype=np.float32)[sequence]
            ),
            weight=distributed.upload(
                np.array([self.normaliser.weight(n) for n in lengths], dtype=np.float32)[sequence]
            ),
            sequence=distributed.upload(sequence),
            engine=distributed.upload(engine),
            fresh=distributed.upload(fresh),
            old=self.old[index] if self.old else None,
            reference=self.reference[index] if self.reference else None,
        )


def prepare(trainer: Trainer, samples: Sequence[Sample], version: int | None = None) -> list[MiniBatch]:
    config, algorithm = trainer.config, trainer.config.algorithm
    minis = []
    for members in mini_batches(samples, config.train.updates_per_step):
        norm_length = algorithm.norm_length or config.rollout.max_new_tokens
        useful = [sample for sample in members if sample.advantage or algorithm.kl_coef or algorithm.entropy_coef]
        # With nothing to learn from, one sample still measures the entropy and the gap to the engine.
        work = trainer.prepare(useful or members[:1])
        minis.append(MiniBatch(config, Normaliser.over(members, algorithm.aggregation, norm_length), work, version))
    for mini, reference in zip(minis, trainer.reference_logprobs([mini.work for mini in minis]) or (), strict=False):
        mini.reference = reference
    # The first update's own forward pass gives its old log-probs.
    for mini in minis[1:]:
        mini.old = trainer.logprobs(mini.work)
    return minis


def update(
    trainer: Trainer,
    samples: Sequence[Sample],
    lr: float,
    probes: Sequence[Trajectory] = (),
    version: int | None = None,
) -> dict[str, float | None]:
    """All ranks call this together, with the same samples. Without any there is no update.

    Tokens from older weights differ from the trainer by design. The engine is then judged by the `probes`, and by the
    samples' tokens of the current `version`.
    """
    start = time.perf_counter()
    is_ahead = trainer.config.rollout.max_staleness > 0
    totals, norms, skipped = np.array(_probed(trainer, probes)), [], 0
    _check_gap(trainer.config, grpo.Sums(*totals))
    minis = prepare(trainer, samples, version if is_ahead else None)
    for mini in minis:
        sums, norm = trainer.backward(mini.work, mini.finish)
        totals += sums
        _check_gap(trainer.config, grpo.Sums(*totals))
        skipped += not trainer.step(lr, norm)
        norms.append(norm)
    distributed.synchronize()
    seconds, total = time.perf_counter() - start, grpo.Sums(*totals)
    return {
        "loss": total.loss / max(1, len(minis)),
        "grad_norm": sum(norms) / max(1, len(minis)),
        "entropy": total.entropy / total.tokens if minis else None,
        "logprob_gap": _mean(total.fresh_gap, total.fresh_tokens),
        **({"logprob_gap_stale": _mean(total.gap, total.gap_tokens)} if is_ahead else {}),
        **({"kl": total.kl / total.tokens} if minis and trainer.config.algorithm.kl_coef else {}),
        "clipped_frac": total.clipped / max(1, total.tokens),
        "lr": lr,
        "skipped_updates": skipped,
        "tokens_computed": sum(mini.work.tokens for mini in minis),
        "time_train": seconds,
        "mfu": sum(mini.work.flops for mini in minis)
        / seconds
        / costs.peak_flops(trainer.model.dtype)
        / distributed.size(),
    }


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None


def _probed(trainer: Trainer, trajectories: Sequence[Trajectory]) -> grpo.Sums:
    nothing = grpo.Sums(*[0.0] * len(grpo.Sums._fields))
    if not trajectories:
        return nothing
    work = trainer.prepare([Sample(trajectory, 0.0, 0) for trajectory in trajectories])
    differences = [np.zeros(0)]
    for batch, logprobs in zip(work.batches, trainer.logprobs(work), strict=False):
        held = [sample.trajectory for sample in batch.samples]
        engine = [own.logprobs[own.loss_mask] for own in held if own.logprobs is not None]
        differences.append(logprobs.cpu().numpy() - np.concatenate([np.zeros(0), *engine]))
    gap = np.abs(np.concatenate(distributed.gather(np.concatenate(differences)))).mean()
    tokens = sum(own.sampled_tokens for own in trajectories)
    return nothing._replace(fresh_gap=float(gap) * tokens, fresh_tokens=tokens)


def _check_gap(config: Config, sums: grpo.Sums) -> None:
    gap, limit = _mean(sums.fresh_gap, sums.fresh_tokens), config.rollout.max_logprob_gap
    # Recorded trajectories come from older weights by design.
    if limit is None or config.rollout.engine == "replay" or gap is None or not gap > limit:
        return
    raise RunError(
        f"The engine's and the trainer's log-probs differ by {gap:.3f} on average, which is "
        f"over rollout.max_logprob_gap ({limit}). They are not computing the same policy, so this update was not made. "
        "Likely causes: an option in rollout.vllm that changes the model or its sampling (quantization, a logits "
        "processor), an environment that alters sampled tokens, a faulty kernel (run `megatron-rl verify` with "
        "model.dtype=bfloat16), or a very low rollout.temperature, which magnifies rounding."
    )
