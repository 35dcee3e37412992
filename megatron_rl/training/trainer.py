"""The trainer is a sharded model with its optimizer. It takes the gradients of any loss on packed batches."""

import gc
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_rl.algorithms.samples import Sample
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning import memory
from megatron_rl.records import Trajectory
from megatron_rl.training import packing, passes
from megatron_rl.training.batching import MicroBatches, pack_micro_batches
from megatron_rl.training.frozen import FrozenModel, Scorer, Scores, choose_linear_layers, score_with
from megatron_rl.training.heads.base import AuxiliaryHead
from megatron_rl.training.heads.mtp import MTPHead
from megatron_rl.training.memory_limits import MemoryLimits
from megatron_rl.training.model_spec import resolve_model_spec
from megatron_rl.training.offloaded_weights import OffloadedWeights
from megatron_rl.training.optim.groups import POLICY
from megatron_rl.training.optim.optimizer import Optimizer
from megatron_rl.training.out_of_memory import PassOutOfMemory, run_or_fail_together
from megatron_rl.training.packing import PackedBatch
from megatron_rl.utils.progress import phase
from model_bridges.errors import RunError, UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.tensor_files import Reader
from model_bridges.model.layers.head import OutputHead
from model_bridges.model.layers.recomputation import Recomputation
from model_bridges.model.layout import Layout
from model_bridges.model.sharded import ShardedModel
from model_bridges.model.stages import arrange_ranks
from model_bridges.runtime import distributed
from model_bridges.spec import ModelSpec
from model_bridges.weights import ShardedWeights

logger = logging.getLogger(__name__)


class Trainer:
    """The policy with its heads, optimizer, KL reference and teachers. The constructor and the methods are collective.

    Without a `spec`, the policy is built for text, and for engines that do not use speculative decoding.
    `read_adapter` gives the LoRA adapters that the run began with, if those were not new. A second trainer on the same
    ranks, such as the critic's, `reuses_process_groups` of the first. With LoRA it may also use the frozen weights of
    that trainer's model, as its `base`.
    """

    def __init__(
        self,
        config: TrainerSettings,
        layout: Layout,
        source: HFCheckpoint,
        reference: HFCheckpoint | None = None,
        *,
        spec: ModelSpec | None = None,
        read_adapter: Reader | None = None,
        reuses_process_groups: bool = False,
        base: ShardedModel | None = None,
    ) -> None:
        self.config = config
        spec = spec or resolve_model_spec(config, source)
        if not reuses_process_groups:
            arrange_ranks(layout)

        self._reference_shares_weights = config.starts_as_reference and not config.copies_reference
        """Whether the KL reference is the policy, with the LoRA adapters that it began with or with none."""
        self._reference = None
        if reference and not self._reference_shares_weights:
            self._reference = FrozenModel(
                reference,
                layout,
                config,
                vision=spec.vision,
                offload=config.train.is_reference_offloaded,
                replays_routes=reference.architecture == source.architecture,
            )
        self.teachers: Scorer | None = None

        dtype = getattr(torch, config.model.dtype)
        self.model = ShardedModel(
            source, layout, dtype, spec, seed=config.seed, read_adapter=read_adapter, defer_rounded=True, base=base
        )
        choose_linear_layers(self.model, config.model)
        self.heads = [head for head in spec.heads if isinstance(head, AuxiliaryHead) and head.is_trained]
        """The auxiliary heads that are trained."""
        self.optimizer = Optimizer(self.model, config.optimizer, [head.param_group for head in self.heads])
        # Megatron has made the master weights from the parameters, which is exact for all but the deferred ones.
        deferred = self.model.deferred
        if distributed.any_rank(deferred):
            self.optimizer.load_weights(self.model.read_initial, wanted=lambda slot: slot.shard.parameter in deferred)
        self._reference_adapters = (
            self.model.copy_adapters() if read_adapter and self._reference_shares_weights else None
        )
        offloads = config.train.are_weights_offloaded
        self.weights = OffloadedWeights(self.model, self.optimizer) if offloads else ShardedWeights(self.model)

        pp_rank = self.model.groups.pp.rank()
        train_mtp = any(isinstance(head, MTPHead) for head in self.heads)
        self.activations = memory.Activations(config.model, source.architecture, layout, pp_rank, train_mtp)
        self.limits = MemoryLimits(config.train, self.activations)
        self._skipped_in_a_row = 0

    @property
    def recomputed(self) -> Recomputation:
        """What the last backward pass recomputed."""
        return self.limits.recomputed

    @property
    def learning_heads(self) -> list[AuxiliaryHead]:
        """Those of `heads` that the current step trains."""
        return [head for head in self.heads if not head.is_resting]

    def finish_step(self, metrics: Mapping[str, float | None]) -> dict[str, dict[str, Any]]:
        """Show the heads a finished step's metrics, and return their states for a checkpoint."""
        for head in self.heads:
            head.finish_step(metrics, self.model.architecture)
        return {head.name: head.state_dict() for head in self.heads}

    def describe_kernels(self) -> str:
        """Return a phrase for the log that names the kernels in use."""
        config = self.config.model
        phrases = [self.model.kernels.DESCRIPTION]
        precision = " in FP8" if config.fp8 else ""
        if config.linear == "transformer_engine":
            phrases.append(f"Transformer Engine's linear layers{precision}")
        elif config.fp8:
            phrases.append(f"our linear layers{precision}")
        phrases.append(self.optimizer.description)
        return "; ".join(phrases)

    def prepare(self, samples: Sequence[Sample]) -> MicroBatches:
        """Divide the samples among the data-parallel ranks, and return this rank's micro-batches."""
        return pack_micro_batches(samples, self.model, self.config.train, self.limits.micro_batch_tokens)

    def logprobs(self, micro_batches: MicroBatches) -> list[Tensor]:
        """Return the log-probs or a scalar head's values, `[predictions]` per micro-batch, on the last stage."""
        return passes.logprobs(self.model, micro_batches.batches, self.config.temperature)

    def sample_logprobs(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        """Return the policy's log-probs of each sample's trained tokens, on every rank."""
        if not samples:
            return []
        # Packing reorders the samples and spreads them over the ranks, so each carries its index as its group.
        micro_batches = self.prepare([Sample.of(sample.trajectory, index) for index, sample in enumerate(samples)])
        logprobs = self.logprobs(micro_batches)
        local: dict[int, NDArray[np.float32]] = {}
        if self.model.reports_predictions:
            for batch, its_logprobs in zip(micro_batches.batches, logprobs, strict=True):
                lengths = [sample.trajectory.sampled_tokens for sample in batch.samples]
                for sample, values in zip(batch.samples, its_logprobs.cpu().split(lengths), strict=True):
                    local[sample.group] = values.numpy()
        by_index = distributed.gather_large(local)
        return [by_index[index] for index in range(len(samples))]

    def reference_logprobs(self, batches: Sequence[PackedBatch]) -> list[Tensor]:
        """Return the KL reference's log-probs, `[predictions]` per micro-batch, on the last pipeline stage."""
        return [scores.logprobs for scores in self.reference_scores(batches)]

    def reference_scores(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        """Return the KL reference's scores for each micro-batch, on the last pipeline stage."""
        if self._reference_shares_weights:
            adapters = self._reference_adapters
            with self.model.with_adapters(adapters) if adapters else self.model.without_adapters():
                return score_with(self.model, batches, self.config.temperature, top_k)
        if self._reference is None:
            raise UserError("The loss needs `reference_logprobs`, and the run has no reference. Set reference.path.")
        return self._reference.score(batches, top_k)

    def teacher_scores(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        """Return the teachers' scores for each micro-batch, on the last pipeline stage."""
        if self.teachers is None:
            raise UserError("The loss needs `teacher_logprobs`, and the run has no teacher. Set teacher.path.")
        return self.teachers.score(batches, top_k)

    def teacher_kl(self, samples: Sequence[Sample]) -> float:
        """Return the mean over the sampled tokens of the policy's log-prob minus the teacher's."""
        if not samples:
            return math.nan
        micro_batches = self.prepare(samples)
        pairs = zip(self.logprobs(micro_batches), self.teacher_scores(micro_batches.batches), strict=True)
        local_sum = sum(float((logprobs - scores.logprobs).sum()) for logprobs, scores in pairs)
        total = distributed.all_sum(local_sum if self.model.reports_predictions else 0)
        return total / sum(sample.trajectory.sampled_tokens for sample in samples)

    def backward(self, micro_batches: MicroBatches, head_loss: passes.HeadLoss) -> tuple[list[float], float]:
        """Replace the gradients by those of one loss. Return the sums of `accumulate`, and the gradient norm."""
        self.optimizer.zero_gradients()
        self.optimizer.reduce_after(len(micro_batches.batches))
        sums = self.accumulate(micro_batches, head_loss)
        return sums, self.optimizer.reduce_gradients()

    def accumulate(
        self,
        micro_batches: MicroBatches,
        head_loss: passes.HeadLoss,
        auxiliary_losses: Sequence[passes.AuxiliaryLoss] = (),
    ) -> list[float]:
        """Add the losses' gradients to this rank's. Return the sum of the losses' results over all ranks.

        If this raises `PassOutOfMemory`, all gradients are zero, including those of earlier calls.
        """
        batches = micro_batches.batches
        recomputation = self.limits.choose_recomputation(batches)

        def run_pass() -> list[Tensor]:
            return passes.run(self.model, batches, self.config.temperature, head_loss, recomputation, auxiliary_losses)

        def catch_up() -> None:
            self.optimizer.catch_up(lambda: self._empty_backward_pass(recomputation))

        try:
            results = run_or_fail_together(run_pass, self.model.layout, batches, catch_up)
        except PassOutOfMemory:
            self.optimizer.discard_gradients()
            raise
        # Only the last stage has results, and its tensor-parallel ranks all have the same.
        local_sums = None
        if results and self.model.groups.tp.rank() == 0:
            local_sums = torch.stack(results).sum(0).tolist()
        sums_by_rank = [sums for sums in distributed.gather(local_sums) if sums is not None]
        return np.sum(sums_by_rank, axis=0).tolist()

    def check_skipped_updates(self, gradient_norm: float) -> None:
        """Stop a run that has skipped the updates of `train.max_idle_steps` steps, and would skip another."""
        self._skipped_in_a_row = 0 if math.isfinite(gradient_norm) else self._skipped_in_a_row + 1
        limit = self.config.train.max_idle_steps * self.config.train.updates_per_step
        if 0 < limit < self._skipped_in_a_row:
            raise RunError(
                f"The last {self._skipped_in_a_row} gradients were not finite, so the model learns nothing. Lower "
                "optimizer.lr, or run `doctor` and `verify` to check the kernels."
            )

    def step(self, lr: float, gradient_norms: Mapping[str, float]) -> bool:
        """Update the parameter groups in `gradient_norms`, and return whether the policy was updated.

        If the policy's gradient is not finite, nothing is updated. If a head's is not, only that head is skipped.
        """
        if not math.isfinite(gradient_norms[POLICY]):
            logger.warning(
                "The gradient is not finite (its norm is %s), so this update is skipped and the weights stay as they "
                "were. If it happens again, lower optimizer.lr and look for extreme rewards.",
                gradient_norms[POLICY],
            )
            return False
        finite_norms = {name: norm for name, norm in gradient_norms.items() if math.isfinite(norm)}
        for head in self.heads:
            if head.name in gradient_norms and head.name not in finite_norms:
                logger.warning("%s has a gradient that is not finite, so it is left out of this update.", head.title)
        self.optimizer.step(lr, finite_norms)
        return True

    def warm_up(self) -> None:
        """Compile the GPU kernels with a small backward pass. A run does this while its engines start."""
        if distributed.device().type != "cuda":
            return
        # Two samples that share a prompt of 64 tokens.
        is_reply = np.arange(128) >= 64
        samples = [Sample.of(Trajectory((is_reply * token).astype(np.int32), is_reply)) for token in (1, 2)]

        with phase("Compiling the trainer's kernels"):
            delta_net = self.model.architecture.delta_net
            if delta_net:
                self.model.kernels.warm_up(delta_net, self.model.layout.tp * self.model.layout.cp)
            self.backward(self.prepare(samples), _sum_of_logprobs)
        # Later, a full garbage collection would walk all of the libraries' objects while the GPU runs out of work.
        gc.freeze()

    def _empty_backward_pass(self, recomputation: Recomputation) -> None:
        """Run a backward pass without samples, which reaches the same parameters as any other."""
        batches = [packing.pack([], multiple=1)]
        auxiliary_losses = [head.loss_for(self.model, batches, scale=0) for head in self.learning_heads]
        passes.run(self.model, batches, self.config.temperature, _sum_of_logprobs, recomputation, auxiliary_losses)


def _sum_of_logprobs(_index: int, head: OutputHead) -> tuple[Tensor, Tensor]:
    """The simplest `HeadLoss`, for a pass whose gradients are not used."""
    return head.loss(lambda _rows, logprobs, _entropy: logprobs.sum()), torch.zeros(1)
