"""Our subclass of vLLM's model runner. It adds multi-step decoding and a fused sampler.

The runner's Python takes longer than a small model's kernels. But between two decode steps, only the tokens and their
positions change. So multi-step decoding advances those on the GPU, and replays the same CUDA graph.
"""

import functools
from typing import Any, override

import torch
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from megatron_rl.engines.vllm import candidates, patches, sampling_kernel
from megatron_rl.engines.vllm.scheduler import num_decode_steps
from megatron_rl.engines.vllm.settings import Settings


class RolloutModelRunner(GPUModelRunner):
    """vLLM's model runner, which can take several decode steps for one scheduler step."""

    MULTI_STEP_BACKENDS: tuple[str, ...] = ("FLASH_ATTN", "TRITON_ATTN")
    """The attention backends that read sequence lengths on the GPU, and have been tested with multi-step decoding.

    FlashInfer plans each step on the host. Replaying its graph would sample from a wrong distribution.
    """

    _num_steps = 1
    """The decode steps of the scheduler step that is under way."""
    _attn_metadata: dict[str, Any]
    _last_step: SamplerOutput

    def why_no_multi_step(self) -> str | None:
        """Return why this runner cannot take several decode steps at a time, or None if it can."""
        if self.speculative_config is not None and not Settings.read(self.vllm_config).adaptive_drafts:
            return "the number of draft tokens is fixed"
        if self.aux_output_connector is not None:
            return "router replay reads the routes after each step"
        if not self.scheduler_config.async_scheduling:
            return "asynchronous scheduling is off"
        if self.use_pp or self.use_dcp or self.dp_size > 1 or self.pcp_manager is not None:
            return "the engine has pipeline, context or data parallelism"
        if self.vllm_config.kv_transfer_config is not None or self.model_config.enable_prompt_embeds:
            return "it has not run with a KV connector or prompt embeddings"
        if self.model_config.logits_processors or self.model_config.return_sampling_mask:
            return "it has not run with logits processors or sampling masks"
        for group in self._attention_groups:
            backend = group.backend.get_name()
            if backend not in self.MULTI_STEP_BACKENDS or not group.supports_draft_decode_metadata_update:
                return f"the attention backend is {backend}"
        if not self.max_graph_batch():
            return "a decode step is not a whole CUDA graph"
        return None

    def why_no_fused_sampler(self) -> str | None:
        """Return why our sampling kernel is never used, or None. `_can_fuse` has the conditions for each batch."""
        if self.sampler.logprobs_mode != "processed_logprobs":
            return "top-p or top-k is on without rollout.sampling_mask"
        has_custom_sampling = (
            type(self.sampler) is not Sampler
            or self.sampler.return_sampling_mask
            or self.batch_sharder is not None
            or self.masked_token_ids is not None
        )
        return "rollout.vllm changes the sampler" if has_custom_sampling else None

    def max_graph_batch(self) -> int:
        """Return the largest batch up to which every decode step is a whole CUDA graph."""
        for batch_size in range(1, self.max_num_reqs + 1):
            if self._decode_graph(batch_size).cg_mode != CUDAGraphMode.FULL:
                return batch_size - 1
        return self.max_num_reqs

    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """Run the first decode step's forward pass. `sample` runs the others."""
        self._num_steps = num_decode_steps(scheduler_output)
        result = super().execute_model(scheduler_output, *args, **kwargs)
        if self._num_steps > 1:
            self._attn_metadata = self.execute_model_state.attn_metadata
        return result

    @override
    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: Any
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Sample from the first step's hidden states, take the further decode steps, and return all their tokens."""
        steps = [self._sample_step(hidden_states, input_batch, grammar_output)]
        if self._num_steps > 1 and self.speculative_config is not None:
            self._forget_accepted_drafts()
        for _ in range(self._num_steps - 1):
            self._advance_inputs(input_batch, steps[-1])
            hidden_states = self._replay_graph(input_batch.num_reqs)
            steps.append(self._sample_step(hidden_states, input_batch, grammar_output))
        self._last_step = steps[-1]
        output = steps[0] if len(steps) == 1 else _concatenate(steps)
        return output, output.num_sampled, output.num_rejected

    @override
    def postprocess_sampled(
        self, idx_mapping: Tensor, sampled_tokens: Tensor, num_sampled: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        """Record the last step's tokens in the requests' state. `_advance_inputs` has recorded the earlier ones."""
        if self._num_steps > 1:
            sampled_tokens = self._last_step.sampled_token_ids
            num_sampled = self._last_step.num_sampled
        super().postprocess_sampled(idx_mapping, sampled_tokens, num_sampled, *args, **kwargs)

    @functools.cached_property
    def _attention_groups(self) -> list[Any]:
        """The groups of softmax attention layers. Gated DeltaNet needs no new metadata between decode steps."""
        groups = [group for cache_group in self.attn_groups for group in cache_group]
        return [group for group in groups if not issubclass(group.backend, GDNAttentionBackend)]

    @functools.cached_property
    def _has_fused_sampler(self) -> bool:
        return self.why_no_fused_sampler() is None

    def _forget_accepted_drafts(self) -> None:
        """Tell Gated DeltaNet that the previous step gave each request one token. It finds its states by that count."""
        # The layers of a cache group share their metadata.
        distinct = {id(metadata): metadata for metadata in self._attn_metadata.values()}
        for metadata in distinct.values():
            if isinstance(metadata, GDNAttentionMetadata) and metadata.num_accepted_tokens is not None:
                metadata.num_accepted_tokens.fill_(1)

    def _advance_inputs(self, batch: InputBatch, step: SamplerOutput) -> None:
        """Update the graph's input buffers in place, so that its next replay reads the tokens that `step` sampled."""
        count = batch.num_reqs
        super().postprocess_sampled(
            batch.idx_mapping, step.sampled_token_ids, step.num_sampled, step.num_rejected, batch.query_start_loc
        )
        if self.vllm_config.use_replayssm_trackers:
            # That call has used this up. vLLM sets it with the attention's metadata, which the next step reuses.
            self.model_state._replayssm_query_start_loc = batch.query_start_loc
        batch.input_ids[:count].copy_(step.sampled_token_ids[:, 0])
        batch.positions[:count].add_(1)
        batch.seq_lens[:count].add_(1)
        self.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, num_tokens_padded=len(batch.positions)
        )
        for group in self._attention_groups:
            group.update_draft_decode_metadata(self._attn_metadata)
        # This updates the M-RoPE positions.
        self.model_state.prepare_inputs(batch, self.req_states)
        if self.supports_mm_inputs:
            # The graph of a model with a vision encoder reads embeddings. This call writes them into its buffer.
            self.model_state.dummy_inputs_embeds(count, batch.input_ids[:count])

    def _decode_graph(self, batch_size: int) -> Any:
        return self.cudagraph_manager.dispatch(
            num_reqs=batch_size, num_tokens=batch_size, uniform_token_count=1, num_active_loras=0
        )

    def _replay_graph(self, batch_size: int) -> Tensor:
        """Run one decode step on the current input buffers, and return its hidden states."""
        return self.cudagraph_manager.run_fullgraph(self._decode_graph(batch_size))

    def _sample_step(self, hidden_states: Tensor, batch: InputBatch, grammar_output: Any) -> SamplerOutput:
        """Sample one token for each request, with our kernel where that applies and otherwise with vLLM's sampler."""
        if grammar_output is not None or not self._can_fuse(batch):
            return super().sample(hidden_states, batch, grammar_output)[0]

        count = batch.num_reqs
        # Where each request has one token, they are in the batch's order.
        last_hidden_states = hidden_states[:count] if batch.num_tokens == count else hidden_states[batch.logits_indices]
        logits = self.model_state.compute_sample_logits(last_hidden_states)
        first = batch.idx_mapping_np[0]
        if self.sampler.sampling_states.num_logprobs[first] > 0:
            ids, logprobs = candidates.sample(logits, self.sampler, first)
            tokens = ids[:, :1].contiguous()
        else:
            temperature = float(self.sampler.sampling_states.temperature.np[first])
            tokens, logprobs = sampling_kernel.sample(logits, temperature)
            ids = tokens

        num_sampled = _constant(1, count, self.device)
        num_rejected = _constant(0, count, self.device)
        if batch.has_prefill:
            # A prefill chunk that does not end its prompt gives no token.
            num_sampled, num_rejected = get_num_sampled_and_rejected(
                num_sampled.clone(),
                batch.seq_lens,
                batch.cu_num_logits,
                batch.idx_mapping,
                self.req_states.prefill_len.gpu,
            )
        return SamplerOutput(
            sampled_token_ids=tokens,
            # Nothing reads the ranks, so the tokens stand in for them.
            logprobs_tensors=LogprobsTensors(ids, logprobs, selected_token_ranks=tokens[:, 0]),
            num_nans=None,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
        )

    def _can_fuse(self, batch: InputBatch) -> bool:
        """Return whether all requests sample one token from the whole vocabulary, at one temperature above zero.

        If any request wants candidates, return whether `candidates.sample` applies.
        """
        if not self._has_fused_sampler or batch.num_draft_tokens:
            return False
        if self.sampler.sampling_states.max_num_logprobs(batch.idx_mapping_np) > 0:
            return not self.model_config.logits_processors and candidates.can_sample(self.sampler, batch.idx_mapping_np)
        if self.sampler.may_mask_logits[batch.idx_mapping_np].any():
            return False
        temperatures = self.sampler.sampling_states.temperature.np[batch.idx_mapping_np]
        return bool(temperatures[0] > 0 and (temperatures == temperatures[0]).all())


def _concatenate(steps: list[SamplerOutput]) -> SamplerOutput:
    """Join the outputs of several decode steps into the form that vLLM uses for accepted draft tokens."""
    tokens = torch.cat([step.sampled_token_ids for step in steps], dim=1)  # [requests, steps]
    logprobs = torch.stack([step.logprobs_tensors.logprobs for step in steps], dim=1)  # [requests, steps, columns]
    ids = tokens[:, :, None]
    if logprobs.shape[2] > 1:
        ids = torch.stack([step.logprobs_tensors.logprob_token_ids for step in steps], dim=1)
    return SamplerOutput(
        sampled_token_ids=tokens,
        logprobs_tensors=LogprobsTensors(
            logprob_token_ids=ids.flatten(0, 1),
            logprobs=logprobs.flatten(0, 1),
            selected_token_ranks=tokens.view(-1),
            cu_num_generated_tokens=list(range(0, tokens.numel() + 1, len(steps))),
        ),
        num_nans=None,
        num_sampled=_constant(len(steps), len(tokens), tokens.device),
        num_rejected=steps[-1].num_rejected,
    )


@functools.cache
def _constant(value: int, size: int, device: torch.device) -> Tensor:
    """Return an int32 vector of one value. It is shared between steps, so nothing may write to it."""
    return torch.full([size], value, dtype=torch.int32, device=device)


patches.check_overrides(RolloutModelRunner, GPUModelRunner)
