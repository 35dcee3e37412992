"""Our sampler for a decode step, with or without draft tokens. It takes the place of vLLM's for the common batches."""

import functools

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from megatron_rl.engines.vllm import candidates, sampling_kernel


def why_off(runner: GPUModelRunner) -> str | None:
    """Return why this runner never uses our sampler, or None. `applies` has the conditions for each batch."""
    if runner.sampler.logprobs_mode != "processed_logprobs":
        return "top-p or top-k is on without rollout.sampling_mask"
    has_custom_sampling = (
        type(runner.sampler) is not Sampler
        or runner.sampler.return_sampling_mask
        or runner.batch_sharder is not None
        or runner.masked_token_ids is not None
    )
    return "rollout.vllm changes the sampler" if has_custom_sampling else None


def applies(runner: GPUModelRunner, batch: InputBatch) -> bool:
    """Return whether `sample` can take this batch.

    All requests must sample from the whole vocabulary at one temperature above zero, or with settings that
    `candidates.sample` takes. With draft tokens, only the former is possible.
    """
    requests = batch.idx_mapping_np
    states = runner.sampler.sampling_states
    if batch.num_draft_tokens and not _has_plain_drafts(runner, batch):
        return False
    if states.max_num_logprobs(requests) > 0:
        is_plain = not batch.num_draft_tokens and not runner.model_config.logits_processors
        return is_plain and candidates.can_sample(runner.sampler, requests)
    if runner.sampler.may_mask_logits[requests].any():
        return False
    temperatures = states.temperature.np[requests]
    return bool(temperatures[0] > 0 and (temperatures == temperatures[0]).all())


def sample(runner: GPUModelRunner, hidden_states: Tensor, batch: InputBatch) -> SamplerOutput:
    """Sample each request's next token, or verify its draft tokens."""
    rows = batch.num_reqs + batch.num_draft_tokens
    # Where no request has a prefill chunk, every token gives logits.
    hidden_states = hidden_states[:rows] if batch.num_tokens == rows else hidden_states[batch.logits_indices]
    logits = runner.model_state.compute_sample_logits(hidden_states)
    first = batch.idx_mapping_np[0]
    temperature = float(runner.sampler.sampling_states.temperature.np[first])
    if batch.num_draft_tokens:
        return _verify(logits, batch, temperature, runner.rejection_sampler.synthetic_conditional_rates)

    if runner.sampler.sampling_states.num_logprobs[first] > 0:
        ids, logprobs = candidates.sample(logits, runner.sampler, first)
        tokens = ids[:, :1].contiguous()
    else:
        tokens, logprobs = sampling_kernel.sample(logits, temperature)
        ids = tokens

    num_sampled = constant(1, rows, logits.device)
    num_rejected = constant(0, rows, logits.device)
    if batch.has_prefill:
        # A prefill chunk that does not end its prompt gives no token.
        num_sampled, num_rejected = get_num_sampled_and_rejected(
            num_sampled.clone(),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            runner.req_states.prefill_len.gpu,
        )
    return SamplerOutput(
        sampled_token_ids=tokens,
        # Nothing reads the ranks, so the tokens stand in for them.
        logprobs_tensors=LogprobsTensors(ids, logprobs, selected_token_ranks=tokens[:, 0]),
        num_nans=None,
        num_sampled=num_sampled,
        num_rejected=num_rejected,
    )


@functools.cache
def constant(value: int, size: int, device: torch.device) -> Tensor:
    """Return an int32 vector of one value. It is shared between steps, so nothing may write to it."""
    return torch.full([size], value, dtype=torch.int32, device=device)


def _has_plain_drafts(runner: GPUModelRunner, batch: InputBatch) -> bool:
    """Return whether every request has as many draft tokens, and each is the draft model's likeliest token."""
    lengths = batch.num_draft_tokens_per_req
    is_uniform = not batch.has_prefill and bool((lengths == lengths[0]).all())
    is_standard = runner.speculative_config.rejection_sample_method in ("standard", "synthetic")
    return is_uniform and is_standard and runner.speculator.draft_logits is None and not runner.adaptive_verification


def _verify(logits: Tensor, batch: InputBatch, temperature: float, synthetic_rates: Tensor | None) -> SamplerOutput:
    """Sample a token at every position, and keep them up to the first that differs from its draft token.

    Each kept token is then a sample of the policy, given the tokens before it. Since the drafts are not random, no
    rejection sampler could keep more. With vLLM's `synthetic_rates`, a benchmark makes samples equal their drafts.
    """
    inputs = batch.input_ids[: len(logits)].view(batch.num_reqs, -1)
    query_length = inputs.shape[1]
    drafts = inputs[:, 1:]
    forced = None
    if synthetic_rates is not None:
        is_forced = torch.rand(drafts.shape, device=drafts.device) < synthetic_rates[: query_length - 1]
        forced = torch.nn.functional.pad(drafts.where(is_forced, -1), (0, 1), value=-1)

    ids, logprobs = sampling_kernel.sample(logits, temperature, forced=forced)
    tokens = ids.view_as(inputs)
    num_accepted = (tokens[:, :-1] == drafts).cumprod(1).sum(1, dtype=torch.int32)
    first_rows = list(range(0, len(ids) + 1, query_length))
    return SamplerOutput(
        sampled_token_ids=tokens,
        logprobs_tensors=LogprobsTensors(ids, logprobs, ids[:, 0], cu_num_generated_tokens=first_rows),
        num_nans=None,
        num_sampled=num_accepted + 1,
        num_rejected=query_length - 1 - num_accepted,
    )
