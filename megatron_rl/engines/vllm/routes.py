"""Router replay under multi-step decoding.

vLLM's connector reads the experts that the routers chose once per scheduler step, from a buffer that every decode step
overwrites. Our subclass keeps those of each decode step. It then hands them on as one long step with draft tokens.
"""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.aux_output_connector.routed_experts import RoutedExpertsBuffer
from vllm.distributed.aux_output_connector.worker import InlineAuxOutputWorkerConnector, PendingAuxOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from megatron_rl.engines.vllm.multi_step import lookahead_tokens


class MultiStepRoutes(InlineAuxOutputWorkerConnector):
    """vLLM's worker-side connector for routed experts, for scheduler steps that have several decode steps."""

    _buffer: RoutedExpertsBuffer | None
    """Holds routes on the host until their cache block is complete. Only the first worker has one."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._decode_steps: list[Tensor] = []
        """The routes of each decode step so far, as `[requests, query_length, layers, top_k]`."""
        self._joined: Tensor | None = None
        """The routes of a whole scheduler step, as `[requests, tokens, layers, top_k]`."""

    def keep_decode_step(self, batch: InputBatch) -> None:
        """Copy the routes of the decode step that has just run."""
        routes = self._capturer.device_buffer[: batch.num_tokens]
        self._decode_steps.append(routes.unflatten(0, (batch.num_reqs, -1)).clone())

    def join_decode_steps(self, is_rejected: Tensor) -> None:
        """Join the kept routes. `is_rejected` is `[requests, tokens]`, over the tokens that all of those steps read."""
        routes = torch.cat(self._decode_steps, dim=1)
        self._decode_steps.clear()
        # vLLM expects a request's rejected tokens at its end.
        order = is_rejected.to(torch.uint8).argsort(dim=1, stable=True)
        self._joined = routes.take_along_dim(order[:, :, None, None], dim=1)

    @override
    def prepare_output(self, input_batch: InputBatch) -> PendingAuxOutput | None:
        pending = super().prepare_output(input_batch)
        joined = self._joined
        self._joined = None
        if pending is not None and joined is not None:
            requests, tokens = joined.shape[:2]
            pending.routed_experts_gpu = joined.flatten(0, 1).to(pending.routed_experts_gpu.dtype)
            pending.query_start_loc = tokens * np.arange(requests + 1)
        return pending

    @override
    def initialize_output_storage(self, kv_cache_config: Any) -> None:
        """Give the host's buffer room for the further decode steps. vLLM sizes it for one."""
        super().initialize_output_storage(kv_cache_config)
        buffer = self._buffer
        if buffer is None:
            return
        config = self._vllm_config
        requests = config.scheduler_config.max_num_seqs
        further_tokens = requests * lookahead_tokens(config.num_speculative_tokens)
        self._buffer = RoutedExpertsBuffer(
            buffer.dtype,
            buffer.shape_per_token,
            buffer.block_size,
            max_num_seqs=requests,
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens + further_tokens,
            max_concurrent_batches=config.max_concurrent_batches,
        )
