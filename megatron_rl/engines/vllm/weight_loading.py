"""The receiving end of the weight sync, in one of vLLM's workers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_rl.engines.vllm.fp8 import Fp8Sync
from megatron_rl.weight_sync import buckets, check, transports
from model_bridges import slices
from model_bridges.mapping import is_experts, is_mtp
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

type Share = tuple[Entry, Sequence[Entry]]
"""An entry of a bucket, and the parts of it that this worker received."""


class WeightLoader:
    """Loads buckets of Hugging Face tensors into a worker's model with vLLM's own loaders, and checksums the result."""

    def __init__(
        self,
        model_runner: Any,
        sent: check.SentTensors,
        *,
        rank: int,
        world_size: int,
        fp8: bool,
    ) -> None:
        self._runner = model_runner
        self._model = model_runner.get_model()
        self._draft_model = model_runner.get_draft_model()
        self._sent = sent
        self._rank = rank
        self._world_size = world_size
        self._fp8 = Fp8Sync(self._parameters(), sent, rank, world_size) if fp8 else None
        self._held: check.Held | None = None
        """The slices that the transport sends to this worker, or None if it sends whole tensors."""

    def held_slices(self) -> check.Held:
        """Return the slices of each tensor that this worker holds."""
        return check.held_slices(self._parameters(), self._sent, self._rank, self._world_size)

    def attach(self, handles: Sequence[transports.Handle]) -> None:
        """Open the transport from which `load` reads."""
        self._receive = transports.open_receiver(handles, self._rank)
        self._held = self.held_slices() if transports.is_sharded(handles) else None

    def load(self, entries: Sequence[Entry]) -> None:
        """Receive one bucket, and load it."""
        buffer = self._receive(entries, buckets.share_bytes(entries, self._held))
        shares = list(zip(entries, buckets.share(entries, self._held), strict=True))
        if self._fp8:
            self._fp8.make_room(entries)
        if is_experts(entries[0].name):
            self._load_experts(buffer, shares)
        else:
            self._load_dense(buffer, shares)
        if self._fp8:
            self._fp8.quantize_complete()
        distributed.synchronize()

    def detach(self) -> None:
        """Close the transport."""
        del self._receive

    def finish(self) -> check.Holdings:
        """End a sync, and return the checksums of all parameters."""
        # This quantizes the draft model's copy of the head again.
        self._runner.on_target_weights_replaced()
        if self._held is not None or self._fp8 or self._draft_model is not None:
            # Those cases made temporary tensors, and the trainer needs the memory.
            torch.cuda.empty_cache()
        if self._fp8:
            return self._fp8.finish()
        return check.holdings(self._parameters(), self._sent, self._rank, self._world_size)

    def _load_dense(self, buffer: Tensor, shares: Sequence[Share]) -> None:
        """Load tensors other than experts. An empty share is loaded too, as that zeroes a vocabulary's padding."""
        self._model.load_weights(
            (self._name_in_engine(entry.name), _expand(buffer, entry, parts))
            for entry, parts in shares
            if not is_mtp(entry.name)
        )
        if self._draft_model is not None:
            self._draft_model.load_weights(
                (entry.name, _expand(buffer, entry, parts)) for entry, parts in shares if is_mtp(entry.name)
            )

    def _name_in_engine(self, name: str) -> str:
        """Add the vision-language wrapper's prefix, which a text-only checkpoint's names lack."""
        prefix = "model.language_model." if hasattr(self._model, "language_model") else "model."
        return re.sub(r"^model\.(?!visual\.)(language_model\.)?", prefix, name)

    def _load_experts(self, buffer: Tensor, shares: Sequence[Share]) -> None:
        """Load some experts of a fused tensor. The model's own loader takes such a tensor only whole."""
        parameters: dict[str, Any] = {check.source_name(name): value for name, value in self._parameters().items()}
        for entry, parts in shares:
            if not parts:
                continue
            # With expert parallelism, a worker holds only some of the experts.
            experts = parts[0].region[0]
            matrices = _expand(buffer, replace(entry, region=slices.with_range(entry.region, 0, experts)), parts)
            parameter = parameters[check.bare_name(entry.name)]
            is_gate_up = entry.name.endswith("gate_up_proj")
            weight_name = "w13_weight" if is_gate_up else "w2_weight"
            shard_ids = ("w1", "w3") if is_gate_up else ("w2",)
            for expert, matrix in zip(experts, matrices, strict=True):
                for shard_id, shard in zip(shard_ids, matrix.chunk(len(shard_ids)), strict=True):
                    parameter.weight_loader(parameter, shard, weight_name, shard_id=shard_id, expert_id=expert)

    def _parameters(self) -> check.Parameters:
        """Return each parameter once. The draft model's embedding is listed only if it is not the policy's."""
        modules = {"model": self._model}
        if self._draft_model is not None:
            modules["mtp"] = self._draft_model.model
            # A quantized head is derived from the policy's, and no sync sends it.
            if self._runner.speculative_config.draft_lm_head_quantization is None:
                modules["draft_model"] = self._draft_model
        return dict(torch.nn.ModuleDict(modules).named_parameters())


def _expand(buffer: Tensor, entry: Entry, parts: Sequence[Entry]) -> Tensor:
    """Return a tensor of the entry's whole shape, in which only this worker's parts are set.

    vLLM's loaders cut those parts out by their own rules. So the check after the sync, which chose the parts, still
    fails if it and vLLM disagree about where they belong.
    """
    if parts and parts[0].region == entry.region:
        return parts[0].view(buffer)
    whole = buffer.new_empty(slices.shape_of(entry.region), dtype=entry.dtype)
    for part in parts:
        whole[slices.within(part.region, entry.region)] = part.view(buffer)
    return whole
