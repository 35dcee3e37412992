"""Methods that vLLM adds to each of its workers."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.sampler import Sampler

from megatron_rl.rollout import proof, sampling_kernel, staging
from megatron_rl.rollout.protocol import Entry


class Extension:
    model_runner: Any

    def scale_logits(self, scale: float) -> None:
        for module in self.model_runner.get_model().modules():
            if isinstance(module, LogitsProcessor):
                module.scale *= scale

    def fuse_sampling(self) -> None:
        """For steps that sample by temperature alone. vLLM's second model runner has such a kernel of its own."""
        sampler = self.model_runner.sampler
        if not isinstance(sampler, Sampler):
            return
        general = sampler.forward

        def forward(logits: torch.Tensor, sampling_metadata: Any, **others: Any) -> SamplerOutput:
            asked = sampling_metadata
            if others or not asked.all_random or asked.top_p is not None or asked.top_k is not None:
                return general(logits, asked, **others)
            tokens, logprobs = sampling_kernel.sample(logits, asked.temperature)
            # Nothing reads the ranks.
            return SamplerOutput(tokens, LogprobsTensors(tokens, logprobs, selected_token_ranks=tokens[:, 0]))

        sampler.forward = forward

    def attach_staging(self, handle: bytes) -> None:
        self._staging = staging.attach(pickle.loads(handle))

    def load_bucket(self, entries: Sequence[Entry]) -> None:
        model, tensors = self.model_runner.get_model(), staging.views(self._staging, entries)
        if hasattr(model, "language_model"):
            # A text-only checkpoint lacks the wrapper's names.
            tensors = {
                f"model.language_model.{proof.bare_name(name)}" if name.startswith("model.") else name: tensor
                for name, tensor in tensors.items()
            }
        model.load_weights(tensors.items())
        if self._staging.is_cuda:
            torch.cuda.synchronize()

    def finish_sync(self, seed: int) -> dict[str, int]:
        torch.manual_seed(seed)
        np.random.seed(seed)
        return proof.parameter_checksums(self.model_runner.get_model())
