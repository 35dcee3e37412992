"""`OffloadingEngineManager` lets a run's engines and its trainer take turns with the GPU's room for the weights."""

from dataclasses import replace
from typing import override

from megatron_rl.config import Config
from megatron_rl.engines.placement import Placement
from megatron_rl.run.engine_manager import EngineManager
from megatron_rl.training.offloaded_weights import OffloadedWeights
from model_bridges.weights import Weights


class OffloadingEngineManager(EngineManager):
    """Engines that take turns with the trainer's weights, so that a GPU holds one copy (`train.offload_weights`).

    The weights leave before the engines wake, because vLLM allocates all of its own at once. They return once the
    engines sleep. A run calls `sleep` before every pass, so it needs to know nothing of this.
    """

    def __init__(self, config: Config, placement: Placement, *, starts_first: bool = False) -> None:
        # The sync's buffer is as large as the embedding, which on a small GPU is more than the engine's cache.
        super().__init__(config, replace(placement, keeps_sync_buffer=False), starts_first=starts_first)
        self._weights: OffloadedWeights | None = None
        """The trainer's weights, from the first sync on."""

    @override
    async def sync(self, weights: Weights, version: int) -> None:
        assert isinstance(weights, OffloadedWeights)
        self._weights = weights
        if weights.is_offloaded:
            # The engines are awake, and their cache has the memory through which the weights are streamed.
            await self._force_sleep()
        weights.offload()
        await super().sync(weights, version)

    @override
    async def sleep(self) -> None:
        if self._weights is None or not self._weights.is_offloaded:
            return
        await self._force_sleep()
        self._weights.reload()

    async def _force_sleep(self) -> None:
        """Put the engines to sleep, even if their weights are no longer the latest."""
        self.is_current = False
        await self.router.sleep()
