"""A mini-batch holds the samples of one optimizer update, packed and with everything that its loss needs."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from megatron_rl.algorithms.aggregation import Normaliser
from megatron_rl.algorithms.loss_types import Loss
from megatron_rl.training.batching import MicroBatches
from megatron_rl.training.frozen import Scores


@dataclass(kw_only=True)
class MiniBatch:
    """This rank's part of a mini-batch.

    Each list has an entry per micro-batch. It is empty before the last pipeline stage, and if the loss does not use it.
    """

    loss: Loss
    normaliser: Normaliser
    micro_batches: MicroBatches
    head_predictions: Counter[str] = field(default_factory=Counter)
    """The number of each auxiliary head's predictions on all ranks, by the head's name."""
    step: int = 1
    prepared_at: int = 0
    """How many updates the optimizer had made when the mini-batch was prepared."""
    old_logprobs: list[Tensor] | None = None
    """The log-probs under the weights of that time. With None, the forward pass that trains must give them."""
    reference_logprobs: list[Tensor] = field(default_factory=list)
    teacher_scores: list[Scores] = field(default_factory=list)
    has_high_entropy: list[Tensor] = field(default_factory=list)
