"""The kernels that vLLM's CPU backend calls. A cache is `[blocks, heads, block size, dim]`."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def store(key, value, key_cache, value_cache, slots, *_, **__):
    for new, cache in ((key, key_cache), (value, value_cache)):
        by_token = cache.transpose(1, 2)
        by_token[slots.div(cache.shape[2], rounding_mode="floor"), slots.remainder(cache.shape[2])] = new[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    size, repeats = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for (start, stop), length, blocks in zip(
        pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table, strict=False
    ):
        seen = torch.arange(length)
        keys, values = (
            cache.transpose(1, 2)[blocks[seen // size].long(), seen % size].float().repeat_interleave(repeats, 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float(), keys) * scale
        scores.masked_fill_(seen > seen[start - stop :, None], -torch.inf)
        output[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def gates(A_log, a, b, dt_bias):
    log_decay = F.softplus(a.float() + dt_bias) * -A_log.float().exp()
    return log_decay.unsqueeze(0), torch.sigmoid(b.float()).unsqueeze(0)


def _advance(states, q, k, v, log_decay, beta):
    """One token of each of a batch of sequences. `states` is `[batch, heads, key, value]`."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    states = states.float() * log_decay.exp()[:, :, None, None]
    surprise = v - torch.einsum("bhk,bhkv->bhv", k, states)
    states = states + torch.einsum("bh,bhk,bhv->bhkv", beta, k, surprise)
    return states, (torch.einsum("bhk,bhkv->bhv", q, states) / k.shape[-1] ** 0.5).to(v.dtype)


def decode(A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, **_):
    rows = initial_state_indices.long()
    inputs = (x[0] for x in (q, k, v, *gates(A_log, a, b, dt_bias)))
    states, output = _advance(initial_state_source[rows], *inputs)
    initial_state_source[rows] = states.to(initial_state_source.dtype)
    return output.unsqueeze(1)


def verify_drafts(A_log, dt_bias, q, k, v, a, b, initial_state_source, spec_state_indices, **batch):
    """A sequence goes on from the state of its last accepted token, and keeps one for each new token."""
    (log_decay,), (beta,) = gates(A_log, a, b, dt_bias)
    output, spans = torch.zeros_like(v), pairwise(batch["cu_seqlens"].tolist())
    for slots, accepted, span in zip(spec_state_indices.tolist(), batch["num_accepted_tokens"], spans, strict=True):
        state = initial_state_source[slots[accepted - 1]][None]
        for slot, token in zip(slots, range(*span), strict=False):
            state, output[token] = _advance(state, *(x[token][None] for x in (q, k, v, log_decay, beta)))
            initial_state_source[slot] = state[0]
    return output


def prefill(query, key, value, g, beta, initial_state, cu_seqlens, **_):
    output, states, lengths = torch.zeros_like(value), initial_state.float(), cu_seqlens.diff()
    for position in range(int(lengths.max())):
        running = lengths > position
        tokens = (cu_seqlens[:-1][running] + position).long()
        states[running], output[0, tokens] = _advance(
            states[running], *(x[0, tokens] for x in (query, key, value, g, beta))
        )
    return output, states


def prefill_in_place(initial_state, initial_state_indices, **inputs):
    rows = initial_state_indices.long()
    output, states = prefill(initial_state=initial_state[rows], **inputs)
    initial_state[rows] = states.to(initial_state.dtype)
    return output, None


def convolve_token(x, states, weight, bias, activation, indices, *_):
    """`x` is `[batch, channels]`, and `states` `[slots, channels, width - 1]`."""
    assert bias is None and activation == "silu"
    window = torch.cat([states[indices.long()], x[..., None]], -1)
    states[indices.long()] = window[..., 1:]
    return F.silu((window.float() * weight).sum(-1)).to(x.dtype)


def mix_experts(output, x, gate_up, down, _gate_up_bias, _down_bias, weights, routes, *_):
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in routes[routes >= 0].unique().tolist():
        tokens, choices = (routes == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens].float(), gate_up[expert].float()).chunk(2, -1)
        total[tokens] += F.linear(F.silu(gate) * up, down[expert].float()) * weights[tokens, choices, None]
    output.copy_(total)


def nothing(*_, **__):
    return None


def quantize_tokens(x, use_per_token_if_dynamic):
    assert use_per_token_if_dynamic
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 448
    return (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def multiply_fp8(a, b, a_scales, b_scales, dtype, bias):
    product = (a.float() * a_scales) @ (b.float() * b_scales.T)
    return (product if bias is None else product + bias).to(dtype)


def apply_local_experts(_self, *, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    """vLLM's experts for a CPU ignore `expert_map`, which expert parallelism needs."""
    local_routes = topk_ids if expert_map is None else expert_map[topk_ids]
    mix_experts(output, hidden_states, w1, w2, None, None, topk_weights, local_routes)


def mix_fp8_experts(x, gate_up, down, weights, routes, *, expert_map, quant_config, **_):
    output = torch.empty_like(x)
    local_routes = routes if expert_map is None else expert_map[routes]
    gate_up = gate_up.float() * quant_config.w1_scale
    down = down.float() * quant_config.w2_scale
    mix_experts(output, x, gate_up, down, None, None, weights, local_routes)
    return output


TORCH_OPS = {
    "init_cpu_memory_env": nothing,
    "silu_and_mul": nothing,
    "causal_conv1d_update_cpu_vec": convolve_token,
    "prepack_moe_weight": lambda weight, packed, _isa: packed.copy_(weight),
    "cpu_fused_moe": mix_experts,
}
CPU_OPS = {
    "cpu_attn_get_scheduler_metadata": nothing,
    "cpu_attn_reshape_and_cache": store,
    "cpu_attention_with_kv_cache": attend,
    "fused_gdn_gating_cpu": gates,
    "fused_sigmoid_gating_delta_rule_update_cpu": decode,
    "fused_sigmoid_gating_delta_rule_update_spec_cpu": verify_drafts,
    "chunk_gated_delta_rule_cpu": prefill_in_place,
}
FP8_OPS = {"scaled_fp8_quant": quantize_tokens, "cutlass_scaled_mm": multiply_fp8}
