"""An update trains on one step's samples, with the passes that its loss needs and no others."""

import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.algorithms.loss import Loss, PolicyLoss
from megatron_rl.planning import costs
from megatron_rl.records import Sample, Trajectory
from megatron_rl.training.batching import mini_batches
from megatron_rl.training.minibatch import MiniBatch
from megatron_rl.training.trainer import Trainer
from model_bridges.errors import RunError
from model_bridges.runtime import distributed

type Metrics = dict[str, float | None]


class Update:
    """All ranks call each method together, with the same samples: `prepare`, then the others for each mini-batch.

    It stops the run where the engine's log-probs are not the trainer's. Tokens from older weights differ by design.
    Given the `version` of the current ones, it goes by their tokens alone, and by the `probes`.
    """

    def __init__(self, trainer: Trainer, version: int | None = None, probes: Sequence[Trajectory] = ()) -> None:
        self._trainer, self._version, self._probes = trainer, version, probes
        self._sums = Counter[str]()
        self._norms: list[float] = []
        self._minis: list[MiniBatch] = []
        self._skipped = 0

    def prepare(self, samples: Sequence[Sample], loss: Loss, updates: int = 1) -> list[MiniBatch]:
        """Pack the samples, and take the old and the reference's log-probs. Without samples there is no mini-batch."""
        trainer, algorithm = self._trainer, self._trainer.config.algorithm
        self._start, self._loss = time.perf_counter(), loss
        self._measure_probes()
        for members in mini_batches(samples, updates):
            useful = [sample for sample in members if sample.advantage or not loss.skips_zero_advantage]
            # With nothing to learn from, one sample still measures the entropy and the gap to the engine.
            micro = trainer.prepare(useful or members[:1])
            normaliser = Normaliser.over(members, algorithm.aggregation, trainer.config.norm_length)
            self._minis.append(MiniBatch(loss, normaliser, micro, self._version))
        references = trainer.reference_logprobs([mini.micro for mini in self._minis]) or ()
        for mini, reference in zip(self._minis, references, strict=False):
            mini.reference = reference
        # The first update's own forward pass gives its old log-probs.
        for mini in self._minis[1:]:
            mini.old = trainer.logprobs(mini.micro)
        self._end = time.perf_counter()
        return self._minis

    def forward_backward(self, mini: MiniBatch) -> None:
        """Set the gradients."""
        sums, norm = self._trainer.backward(mini.micro, mini.finish)
        self._norms.append(norm)
        self._add(dict(zip(mini.names, sums, strict=True)))

    def step(self, lr: float) -> None:
        self._skipped += not self._trainer.step(lr, self._norms[-1])
        distributed.synchronize()
        self._end = time.perf_counter()

    def metrics(self) -> Metrics:
        count, seconds = max(1, len(self._minis)), self._end - self._start
        peak = costs.peak_flops(self._trainer.model.dtype) * distributed.size()
        return {
            "loss": self._sums["loss"] / count,
            "grad_norm": sum(self._norms) / count,
            "entropy": self._mean("entropy"),
            "logprob_gap": self._mean("fresh_gap", "fresh_tokens"),
            **({} if self._version is None else {"logprob_gap_stale": self._mean("gap", "gap_tokens")}),
            **{name: self._mean(name) for name in self._loss.metrics},
            "skipped_updates": self._skipped,
            "tokens_computed": sum(mini.micro.tokens for mini in self._minis),
            "time_train": seconds,
            "mfu": sum(mini.micro.flops for mini in self._minis) / seconds / peak,
        }

    def _mean(self, name: str, over: str = "tokens") -> float | None:
        return self._sums[name] / self._sums[over] if self._sums[over] else None

    def _measure_probes(self) -> None:
        if not self._probes:
            return
        micro = self._trainer.prepare([Sample(trajectory, 0.0, 0) for trajectory in self._probes])
        differences = [np.zeros(0)]
        for batch, logprobs in zip(micro.batches, self._trainer.logprobs(micro), strict=False):
            held = [sample.trajectory for sample in batch.samples]
            rollout_logprobs = [probe.logprobs[probe.loss_mask] for probe in held if probe.logprobs is not None]
            differences.append(logprobs.cpu().numpy() - np.concatenate([np.zeros(0), *rollout_logprobs]))
        gap = np.abs(np.concatenate(distributed.gather(np.concatenate(differences)))).mean()
        tokens = sum(probe.sampled_tokens for probe in self._probes)
        self._add({"fresh_gap": float(gap) * tokens, "fresh_tokens": tokens})

    def _add(self, sums: dict[str, float]) -> None:
        self._sums.update(sums)
        limit, gap = self._trainer.config.max_logprob_gap, self._mean("fresh_gap", "fresh_tokens")
        if limit is None or gap is None or not gap > limit:
            return
        raise RunError(
            f"The engine's and the trainer's log-probs differ by {gap:.3f} on average, which is over "
            f"rollout.max_logprob_gap ({limit}). They are not computing the same policy, so this update was not made. "
            "Likely causes: an option in rollout.vllm that changes the model or its sampling (quantization, a logits "
            "processor), an environment that alters sampled tokens, a faulty kernel (run `megatron-rl verify` with "
            "model.dtype=bfloat16), or a very low rollout.temperature, which magnifies rounding."
        )


def train_on(trainer: Trainer, samples: Sequence[Sample], lr: float) -> Metrics:
    """A whole update with the config's policy loss, for a caller that has no run."""
    update, config = Update(trainer), trainer.config
    for mini in update.prepare(samples, PolicyLoss(config.algorithm), config.train.updates_per_step):
        update.forward_backward(mini)
        update.step(lr)
    return update.metrics()
