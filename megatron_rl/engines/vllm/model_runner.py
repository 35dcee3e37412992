"""Our subclass of vLLM's model runner. It adds multi-step decoding, and calls our sampler.

The runner's Python takes longer than a small model's kernels. But between two decode steps, only the tokens and their
positions change. So multi-step decoding advances those on the GPU, and replays the same CUDA graph. The host never
needs to know how many draft tokens a step has accepted.
"""

import functools
from typing import Any, override

import torch
from torch import Tensor
from vllm.config.compilation import CUDAGraphMode
from vllm.distributed.aux_output_connector.worker import AuxOutputWorkerConnector
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from megatron_rl.engines.vllm import fused_sampler, patches
from megatron_rl.engines.vllm.multi_step import REJECTED, Booking, booking_of
from megatron_rl.engines.vllm.routes import MultiStepRoutes


class RolloutModelRunner(GPUModelRunner):
    """vLLM's model runner, which can take several decode steps for one scheduler step."""

    MULTI_STEP_BACKENDS: tuple[str, ...] = ("FLASH_ATTN", "TRITON_ATTN")
    """The attention backends that read sequence lengths on the GPU, and have been tested with multi-step decoding.

    FlashInfer plans each step on the host. Replaying its graph would sample from a wrong distribution.
    """

    _booking: Booking | None = None
    """The booking of the scheduler step that is under way, if that has several decode steps."""
    _first_step: Any
    """What vLLM prepared for the first of them, such as the attention's metadata."""
    _graph: Any
    """The descriptor of the CUDA graph that vLLM chose for the first of them."""
    _last_step: SamplerOutput

    def why_no_multi_step(self) -> str | None:
        """Return why this runner cannot take several decode steps at a time, or None if it can."""
        if not isinstance(self.aux_output_connector, MultiStepRoutes | None):
            return "vLLM sends the routes to an object store"
        if not self.scheduler_config.async_scheduling:
            return "asynchronous scheduling is off"
        if self.use_pp or self.use_dcp or self.dp_size > 1 or self.pcp_manager is not None:
            return "the engine has pipeline, context or data parallelism"
        if self.vllm_config.kv_transfer_config is not None or self.model_config.enable_prompt_embeds:
            return "it has not run with a KV connector or prompt embeddings"
        if self.model_config.logits_processors or self.model_config.return_sampling_mask:
            return "it has not run with logits processors or sampling masks"
        if self.speculative_config and (self.speculative_config.method != "mtp" or self.adaptive_verification):
            return "it has not run with this kind of speculative decoding"
        for group in self._attention_groups:
            backend = group.backend.get_name()
            if backend not in self.MULTI_STEP_BACKENDS or not group.supports_draft_decode_metadata_update:
                return f"the attention backend is {backend}"
        if not any(self.max_graph_batches()):
            return "a decode step is not a whole CUDA graph"
        return None

    def max_graph_batches(self) -> list[int]:
        """Return, for each draft length, the largest batch up to which every decode step is a whole CUDA graph."""
        return [self._max_graph_batch(1 + length) for length in range(1 + self.num_speculative_steps)]

    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """Run the first decode step's forward pass. `sample` runs the others."""
        booking = booking_of(scheduler_output)
        self._booking = booking if booking and booking.steps > 1 else None
        result = super().execute_model(scheduler_output, *args, **kwargs)
        self._first_step = self.execute_model_state if self._booking else None
        return result

    @override
    def prepare_inputs(self, scheduler_output: SchedulerOutput, state: Any, graph: Any, *args: Any) -> InputBatch:
        self._graph = graph
        return super().prepare_inputs(scheduler_output, state, graph, *args)

    @override
    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: Any
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Sample from the first step's hidden states, take the further decode steps, and return all their tokens."""
        uses_ours = self._has_fused_sampler and grammar_output is None and fused_sampler.applies(self, input_batch)

        def sample_step() -> SamplerOutput:
            if uses_ours:
                return fused_sampler.sample(self, hidden_states, input_batch)
            return super(RolloutModelRunner, self).sample(hidden_states, input_batch, grammar_output)[0]

        steps = [sample_step()]
        booking = self._booking
        if booking is None:
            return steps[0], steps[0].num_sampled, steps[0].num_rejected

        accepted_token_counts = self._accepted_token_counts() if self.speculator else []
        routes: MultiStepRoutes | None = self.aux_output_connector
        for _ in range(booking.steps - 1):
            if routes:
                routes.keep_decode_step(input_batch)
            self._record(input_batch, steps[-1])
            drafts = self._draft(input_batch, steps[-1], booking) if self.speculator and booking.runs_drafter else None
            self._advance_inputs(input_batch, steps[-1], drafts if booking.draft_length else None)
            for counts in accepted_token_counts:
                counts[: input_batch.num_reqs].copy_(steps[-1].num_sampled)
            # The graph writes to the buffer that `hidden_states` views.
            self._replay_graph()
            steps.append(sample_step())
        self._last_step = steps[-1]
        output = _concatenate(steps, booking.query_length)
        if routes:
            is_rejected = output.sampled_token_ids == REJECTED
            routes.keep_decode_step(input_batch)
            routes.join_decode_steps(is_rejected)
            output.num_rejected = is_rejected.sum(1)
        return output, output.num_sampled, steps[-1].num_rejected

    @override
    def postprocess_sampled(
        self, idx_mapping: Tensor, sampled_tokens: Tensor, num_sampled: Tensor, *args: Any, **kwargs: Any
    ) -> None:
        """Record the last step's tokens in the requests' state. `_record` has recorded the earlier ones."""
        if self._booking:
            sampled_tokens = self._last_step.sampled_token_ids
            num_sampled = self._last_step.num_sampled
        super().postprocess_sampled(idx_mapping, sampled_tokens, num_sampled, *args, **kwargs)

    @functools.cached_property
    def _attention_groups(self) -> list[Any]:
        """The groups of softmax attention layers."""
        groups = [group for cache_group in self.attn_groups for group in cache_group]
        return [group for group in groups if not issubclass(group.backend, GDNAttentionBackend)]

    @functools.cached_property
    def _has_fused_sampler(self) -> bool:
        return fused_sampler.why_off(self) is None

    def _max_graph_batch(self, query_length: int) -> int:
        for batch_size in range(1, self.max_num_reqs + 1):
            graph = self.cudagraph_manager.dispatch(
                num_reqs=batch_size,
                num_tokens=batch_size * query_length,
                uniform_token_count=query_length,
                num_active_loras=0,
            )
            if graph.cg_mode != CUDAGraphMode.FULL:
                return batch_size - 1
        return self.max_num_reqs

    def _record(self, batch: InputBatch, step: SamplerOutput) -> None:
        """Record a decode step's tokens in the requests' state on the GPU."""
        super().postprocess_sampled(
            batch.idx_mapping, step.sampled_token_ids, step.num_sampled, step.num_rejected, batch.query_start_loc
        )
        if self.vllm_config.use_replayssm_trackers:
            # That call has used this up. vLLM sets it with the attention's metadata, which the next step reuses.
            self.model_state._replayssm_query_start_loc = batch.query_start_loc

    def _draft(self, batch: InputBatch, step: SamplerOutput, booking: Booking) -> Tensor:
        """Run the draft model on a recorded step, and return the next step's `[requests, draft_length]` tokens."""
        states = self.sampler.sampling_states
        self.speculator.prepare_propose(batch, step.num_sampled, step.num_rejected, self.sampler)
        with self.draft_context():
            drafts = self.speculator.propose(
                batch,
                self._first_step.attn_metadata,
                self._first_step.slot_mappings_by_layer,
                last_hidden_states=self._first_step.hidden_states,
                aux_hidden_states=None,
                num_sampled=step.num_sampled,
                num_rejected=step.num_rejected,
                last_sampled=self.req_states.last_sampled_tokens,
                next_prefill_tokens=self.req_states.next_prefill_tokens,
                temperature=states.draft_temperature.gpu,
                seeds=states.seeds.gpu,
                num_speculative_tokens=booking.draft_length,
            )
        return drafts[:, : booking.draft_length]

    def _advance_inputs(self, batch: InputBatch, step: SamplerOutput, drafts: Tensor | None) -> None:
        """Update the graph's input buffers in place, so that its next replay continues after a recorded step."""
        count = batch.num_reqs
        input_ids = batch.input_ids[: batch.num_tokens]
        if drafts is None:
            input_ids.copy_(step.sampled_token_ids[:, 0])
        else:
            last_tokens = self.req_states.last_sampled_tokens[batch.idx_mapping]
            input_ids.view(count, -1).copy_(torch.cat([last_tokens, drafts], dim=1))
        batch.positions[: batch.num_tokens].view(count, -1).add_(step.num_sampled[:, None])
        batch.seq_lens[:count].add_(step.num_sampled)
        self.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, num_tokens_padded=len(batch.positions)
        )
        for group in self._attention_groups:
            group.update_draft_decode_metadata(self._first_step.attn_metadata)
        # This updates the M-RoPE positions.
        self.model_state.prepare_inputs(batch, self.req_states)
        if self.supports_mm_inputs:
            # The graph of a model with a vision encoder reads embeddings. This call writes them into its buffer.
            self.model_state.dummy_inputs_embeds(batch.num_tokens, input_ids)

    def _accepted_token_counts(self) -> list[Tensor]:
        """Return the buffers that tell Gated DeltaNet how many tokens of the previous step each request has kept."""
        all_metadata = self._first_step.attn_metadata.values()
        buffers = [each.num_accepted_tokens for each in all_metadata if isinstance(each, GDNAttentionMetadata)]
        return list({buffer.data_ptr(): buffer for buffer in buffers}.values())

    def _replay_graph(self) -> None:
        """Run one decode step on the current input buffers."""
        self.cudagraph_manager.run_fullgraph(self._graph)


def _concatenate(steps: list[SamplerOutput], query_length: int) -> SamplerOutput:
    """Join the outputs of several decode steps. Each request gets `query_length` tokens for each, or `REJECTED`."""
    tokens = torch.stack([step.sampled_token_ids[:, :query_length] for step in steps], dim=1)
    requests = len(tokens)
    if query_length > 1:
        num_sampled = torch.stack([step.num_sampled for step in steps], dim=1)
        offsets = torch.arange(query_length, device=tokens.device)
        tokens = tokens.where(offsets < num_sampled[:, :, None], REJECTED)
    tokens = tokens.flatten(1)

    def by_request(tables: list[Tensor]) -> Tensor:
        """Turn each step's `[requests * query_length, columns]` into one row for each of `tokens`."""
        return torch.stack(tables).unflatten(1, (requests, query_length)).transpose(0, 1).flatten(0, 2)

    return SamplerOutput(
        sampled_token_ids=tokens,
        logprobs_tensors=LogprobsTensors(
            logprob_token_ids=by_request([step.logprobs_tensors.logprob_token_ids for step in steps]),
            logprobs=by_request([step.logprobs_tensors.logprobs for step in steps]),
            selected_token_ranks=tokens.view(-1),
            cu_num_generated_tokens=list(range(0, tokens.numel() + 1, tokens.shape[1])),
        ),
        num_nans=None,
        num_sampled=fused_sampler.constant(tokens.shape[1], requests, tokens.device),
        num_rejected=steps[-1].num_rejected,
    )


patches.check_overrides(RolloutModelRunner, GPUModelRunner)
patches.check_overrides(MultiStepRoutes, AuxOutputWorkerConnector)
