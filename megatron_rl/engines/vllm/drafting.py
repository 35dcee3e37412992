"""These short cuts are for a pass with drafts on the V2 runner."""

import functools
from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from megatron_rl.engines.vllm import sampling_kernel


def shorten(runner: Any) -> None:
    """After the CUDA graphs are captured."""
    for builder in (each for groups in runner.attn_groups for group in groups for each in group.metadata_builders):
        if isinstance(builder, GDNAttentionMetadataBuilder):
            vars(builder)["build"] = functools.partial(_metadata, builder)
    if runner.sampler.logprobs_mode.endswith("logprobs"):
        vars(rejection_sampler)["compute_topk_scores"] = _logprobs


def _metadata(builder: Any, common_prefix_len: int, common_attn_metadata: Any, **given: Any) -> GDNAttentionMetadata:
    """Where all sequences have drafts. vLLM would select them with a mask on the host, and so wait for the GPU."""
    batch, drafts = common_attn_metadata, given.get("num_decode_draft_tokens_cpu")
    count = 0 if drafts is None else int((drafts.numpy() > 0).cumprod().sum())
    starts, padded = batch.query_start_loc_cpu.numpy(), batch.num_reqs
    if not count or starts[count] < starts[-1] or padded > builder.decode_cudagraph_max_bs:
        return GDNAttentionMetadataBuilder.build(builder, common_prefix_len, batch, **given)
    mode = builder.vllm_config.cache_config.mamba_cache_mode
    table = mamba_get_block_table_tensor(batch.block_table_tensor, batch.seq_lens, builder.kv_cache_spec, mode)
    slots = builder.spec_state_indices_tensor[:padded].copy_(table[:padded, : builder.num_spec + 1])
    if padded > count:
        slots[count:] = 0
    return GDNAttentionMetadata(
        *(0, 0, 0, 0, count, int(starts[count]), batch.num_actual_tokens),
        spec_query_start_loc=builder.spec_query_start_loc[: padded + 1].copy_(batch.query_start_loc[: padded + 1]),
        spec_state_indices_tensor=slots,
        spec_sequence_masks=builder.spec_sequence_masks[:padded],  # Such a pass asks only whether there is one.
        num_accepted_tokens=builder.num_accepted_tokens[:padded].copy_(given["num_accepted_tokens"]),
    )


def _logprobs(logits: Tensor, _top: int, tokens: Tensor, starts: list[int] | None, **_: Any) -> LogprobsTensors:
    """vLLM reads each row with one program, three times."""
    logprobs = logits.gather(1, tokens[:, None].long()).float() - sampling_kernel.normalisers(logits)
    return LogprobsTensors(tokens[:, None], logprobs, tokens, starts)
