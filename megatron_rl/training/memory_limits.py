"""`MemoryLimits` decides how much memory the trainer's passes may take, and lowers that if one runs out."""

import logging
import math
from collections.abc import Callable, Sequence

from megatron_rl.config import TrainConfig
from megatron_rl.planning import gpu_memory, memory
from megatron_rl.training.out_of_memory import PassOutOfMemory
from megatron_rl.training.packing import PackedBatch
from model_bridges.errors import RunError
from model_bridges.model.layers.recomputation import KEEP_ALL, Recomputation
from model_bridges.runtime import distributed

ACTIVATIONS_AFTER_FAILURE = 0.7
"""After a pass has run out of memory, later ones may take this fraction of its estimated activations."""

logger = logging.getLogger(__name__)


class MemoryLimits:
    """The size of the micro-batches, and the recomputation. Both only save memory, and neither changes the gradient.

    A limit that has been lowered stays so until the process ends. The methods are collective.
    """

    def __init__(self, config: TrainConfig, activations: memory.Activations) -> None:
        self._recompute = config.recompute
        self._activations = activations
        self.micro_batch_tokens = config.micro_batch_tokens
        """The most tokens in a micro-batch, unless one sample or unit has more."""
        self.recomputed = KEEP_ALL
        """What the last backward pass recomputed."""
        self._max_activation_bytes = math.inf
        self._last_activation_bytes = 0.0
        """This rank's estimate for the last backward pass."""

    def choose_recomputation(self, batches: Sequence[PackedBatch]) -> Recomputation:
        """Return which activations to recompute, so that the largest of `batches` fits in memory."""
        if not self._recompute:
            return KEEP_ALL
        activations = self._activations
        sizes = [(len(batch.tokens), batch.context) for batch in batches]
        if self._recompute == "auto":
            available = min(gpu_memory.available_bytes(), self._max_activation_bytes)
            needed = max(activations.recomputation(tokens, context, available) for tokens, context in sizes)
        else:
            needed = activations.most_recomputation
        # The ranks of a pipeline stage exchange activations, so they must recompute the same layers.
        by_rank = distributed.gather((activations.pp_rank, needed))
        chosen = max(their_need for their_stage, their_need in by_rank if their_stage == activations.pp_rank)
        if self._recompute == "auto" and chosen.selective and not self.recomputed.selective:
            layers = f" and {chosen.layers} whole layers" if chosen.layers else ""
            logger.info("Recomputing cheap activations%s, so that a micro-batch fits in memory.", layers)
        if chosen.nested and not self.recomputed.nested:
            logger.info("Recomputing every layer twice, with nested checkpoints, so that a micro-batch fits in memory.")
        self.recomputed = chosen
        self._last_activation_bytes = memory.SLACK * max(activations.bytes(*size, chosen) for size in sizes)
        return chosen

    def repeat_until_it_fits[T](self, work: Callable[[], T], *, has_backward: bool) -> T:
        """Return `work()`. Whenever one of its passes runs out of memory, lower a limit and call it again."""
        while True:
            try:
                return work()
            except PassOutOfMemory as error:
                if has_backward and self._should_recompute_more(error):
                    change = self._recompute_more()
                else:
                    change = self._halve_micro_batches(error)
                logger.warning("%s The pass is repeated with %s, which does not change the gradient.", error, change)

    def _should_recompute_more(self, error: PassOutOfMemory) -> bool:
        """Return whether more recomputation comes next. Nested checkpoints cost more than smaller micro-batches."""
        if self._recompute != "auto" or self.recomputed.nested:
            return False
        return self.recomputed < self._activations.most_recomputation or not self._can_divide(error)

    def _can_divide(self, error: PassOutOfMemory) -> bool:
        """Return whether the micro-batch that failed can be divided. Only one sample or unit can exceed the limit."""
        return 1 < error.tokens <= self.micro_batch_tokens

    def _recompute_more(self) -> str:
        self._max_activation_bytes = ACTIVATIONS_AFTER_FAILURE * distributed.all_max(self._last_activation_bytes)
        return "more recomputation"

    def _halve_micro_batches(self, error: PassOutOfMemory) -> str:
        """Halve the size of the micro-batch that failed, or raise a `RunError` if it cannot be divided."""
        if not self._can_divide(error):
            remedies = "shorter samples, optimizer.offload=true, model.lora_rank or more GPUs"
            if self._recompute is False:
                remedies = f"train.recompute=auto, {remedies}"
            raise RunError(
                f"{error} The largest cannot be divided, so the update is not made. Check that no other program uses "
                f"the GPU, or try {remedies}."
            ) from None
        self.micro_batch_tokens = error.tokens // 2
        return f"micro-batches of {self.micro_batch_tokens:,} tokens"
