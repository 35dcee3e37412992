"""vLLM adds these methods to each of its workers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from megatron_rl.engines.vllm import fp8, loading, multi_step
from megatron_rl.engines.vllm import patches as vllm_patches
from megatron_rl.engines.vllm import versions as vllm_versions
from megatron_rl.weight_sync import buckets, check, transports
from model_bridges import slices
from model_bridges.mapping import is_experts, is_mtp
from model_bridges.runtime import distributed
from model_bridges.weights import Entry

# With tensor parallelism the workers are new interpreters, and this is the first of our code that they run.
vllm_patches.apply()
loading.apply()


class Extension:
    model_runner: Any
    parallel_config: Any
    vllm_config: Any
    rank: int
    _fp8: fp8.Fp8Sync | None = None
    _drafter: Any = None
    _drafter_buffers: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()

    def use_drafter(self) -> None:
        """Sleep discards its buffers too, and vLLM restores only the policy's."""
        self._drafter = self.model_runner.get_draft_model()
        self._drafter_buffers = [(buffer, buffer.to("cpu", copy=True)) for buffer in self._drafter.buffers()]
        if vllm_versions.has_known_runners() and self.vllm_config.use_v2_model_runner:
            from megatron_rl.engines.vllm import drafting

            drafting.shorten(self.model_runner)

    def scale_logits(self, scale: float) -> None:
        for module in self.model_runner.get_model().modules():
            if isinstance(module, LogitsProcessor):
                module.scale *= scale

    def fuse_sampling(self) -> None:
        if vllm_versions.has_known_runners():
            from megatron_rl.engines.vllm import sampling

            sampling.fuse(self.model_runner.sampler)

    def expect_forks(self) -> None:
        from megatron_rl.engines.vllm import forking

        forking.copy_in_parts()

    def use_multi_step(self) -> list[int]:
        """Returns the sizes of the batches that can take several steps."""
        if not loading.takes_several_steps(self.vllm_config):
            return []
        states = getattr(self.model_runner.get_model(), "deferred_states", None)
        return multi_step.MultiStep(self.model_runner, states).batch_sizes()

    def expect_fp8(self, sections: Mapping[str, Sequence[check.Section]]) -> None:
        self._fp8 = fp8.Fp8Sync(self._parameters(), sections, self.rank, self.parallel_config.world_size)

    def locate(self, sections: Mapping[str, Sequence[check.Section]]) -> check.Held:
        return check.held_slices(self._parameters(), sections, self.rank, self.parallel_config.world_size)

    def attach_transport(self, handle: transports.Handle, sections: Mapping[str, Sequence[check.Section]]) -> None:
        self._receive = transports.receiver(handle, self.rank)
        self._held = self.locate(sections) if transports.is_sharded(handle) else None

    def load_bucket(self, entries: Sequence[Entry]) -> None:
        model, buffer = self.model_runner.get_model(), self._receive(entries, buckets.share_bytes(entries, self._held))
        if self._fp8:
            self._fp8.make_room(entries)
        # A share may be empty, and still need loading: the loader zeroes a vocabulary's padding.
        shares = list(zip(entries, buckets.share(entries, self._held), strict=True))
        if is_experts(entries[0].name):
            parameters = {check.source_name(name): value for name, value in self._parameters().items()}
            for entry, own in (share for share in shares if share[1]):
                # With expert parallelism it holds whole experts, and only some.
                held = replace(entry, box=slices.with_side(entry.box, 0, own[0].box[0]))
                _load_experts(parameters[check.bare_name(entry.name)], held, _spread(buffer, held, own))
        else:
            # A text-only checkpoint lacks the wrapper's names.
            prefix = "model.language_model." if hasattr(model, "language_model") else "model."
            model.load_weights(
                (re.sub(r"^model\.(?!visual\.)(language_model\.)?", prefix, entry.name), _spread(buffer, entry, own))
                for entry, own in shares
                if not is_mtp(entry.name)
            )
            if self._drafter is not None:
                self._drafter.load_weights((x.name, _spread(buffer, x, own)) for x, own in shares if is_mtp(x.name))
        if self._fp8:
            self._fp8.quantise_whole()
        distributed.synchronize()

    def finish_sync(self, seed: int, sections: Mapping[str, Sequence[check.Section]]) -> check.Holdings:
        torch.manual_seed(seed)
        np.random.seed(seed)
        if self._held is not None or self._fp8:
            torch.cuda.empty_cache()
        with torch.inference_mode():
            for buffer, values in self._drafter_buffers:
                buffer.copy_(values)
            if hasattr(self._drafter, "draft_head"):
                self._drafter.draft_head.refresh()
        if self._fp8:
            return self._fp8.finish()
        return check.holdings(self._parameters(), sections, self.rank, self.parallel_config.world_size)

    def _parameters(self) -> check.Parameters:
        """A parameter is listed once. So a drafter's embedding and head show only if they are not the policy's."""
        drafter = {} if self._drafter is None else {"mtp": self._drafter.model, "drafter": self._drafter}
        return dict(torch.nn.ModuleDict({"model": self.model_runner.get_model()} | drafter).named_parameters())


def _spread(buffer: torch.Tensor, entry: Entry, own: Sequence[Entry]) -> torch.Tensor:
    """The whole entry, of which only the worker's parts are set. vLLM's loaders cut those out by their own rules.

    So the check after the sync, which placed the parts, still fails if it and vLLM disagree about where they belong.
    """
    if own and own[0].box == entry.box:
        return own[0].view(buffer)
    whole = buffer.new_empty(slices.shape_of(entry.box), dtype=entry.dtype)
    for part in own:
        whole[slices.within(part.box, entry.box)] = part.view(buffer)
    return whole


def _load_experts(parameter: Any, entry: Entry, values: torch.Tensor) -> None:
    """The model's own loader takes a fused tensor only whole, so this calls the one that it would."""
    shards, name = (("w1", "w3"), "w13_weight") if entry.name.endswith("gate_up_proj") else (("w2",), "w2_weight")
    for expert, matrix in zip(entry.box[0], values, strict=True):
        for shard, part in zip(shards, matrix.chunk(len(shards)), strict=True):
            parameter.weight_loader(parameter, part, name, shard_id=shard, expert_id=expert)
