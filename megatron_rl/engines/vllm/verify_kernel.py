"""A Triton kernel for Gated DeltaNet in a decode step with draft tokens, on the buffers of vLLM's ReplaySSM.

ReplaySSM keeps a checkpoint `S0` of each head's state. For each later token `j`, a ring buffer has its key `k_j`, its
update `d_j`, and the sum `G_j` of the log decays since the checkpoint. The state after token `t` is then

    S_t = exp(G_t) S0 + sum_{j <= t} exp(G_t - G_j) d_j k_j^T,    with    d_t = beta_t (v_t - decay_t S_{t-1} k_t).

For a large batch, vLLM computes this in float32 without tensor cores. Ours multiplies in TF32, which is faster, and
still more exact than the bf16 of the queries, keys and values.
"""

import triton
import triton.language as tl
from torch import Tensor

HISTORY = 16
"""The most accepted tokens after a checkpoint."""
MIN_HEADS = 512
"""With fewer heads in a batch, vLLM has another kernel. That one divides each head, and so fills the GPU better."""


@triton.jit(do_not_specialize=["slots_stride"])
def _verify(
    qkv_ptr: tl.tensor,  # [tokens, 2 * KEY_HEADS * DIM + HEADS * DIM]
    a_ptr: tl.tensor,  # [tokens, HEADS]
    b_ptr: tl.tensor,  # [tokens, HEADS]
    a_log_ptr: tl.tensor,  # [HEADS]
    dt_bias_ptr: tl.tensor,  # [HEADS]
    states_ptr: tl.tensor,  # [slots, HEADS, DIM, DIM], values by keys
    updates_ptr: tl.tensor,  # [slots, HEADS, RING, DIM]
    keys_ptr: tl.tensor,  # [slots, KEY_HEADS, RING, DIM]
    decays_ptr: tl.tensor,  # [slots, HEADS, RING]
    ring_starts_ptr: tl.tensor,  # [slots]
    accepted_ptr: tl.tensor,  # [slots]
    slots_ptr: tl.tensor,  # [requests]
    token_starts_ptr: tl.tensor,  # [requests + 1]
    out_ptr: tl.tensor,  # [tokens, HEADS, DIM]
    qkv_stride: int,
    a_stride: int,
    b_stride: int,
    states_stride: int,
    updates_stride: int,
    keys_stride: int,
    decays_stride: int,
    ring_starts_stride: int,
    accepted_stride: int,
    slots_stride: int,
    scale: float,
    WINDOW: tl.constexpr,
    RING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """Handle one head of one request. The grid is `(heads, requests)`.

    The new queries and keys are the 16 *probes* of the state: first eight places for queries, then eight for keys.
    """
    head = tl.program_id(0)
    request = tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    first_token = tl.load(token_starts_ptr + request)
    token_count = tl.load(token_starts_ptr + request + 1) - first_token
    slot = tl.load(slots_ptr + request * slots_stride).to(tl.int64)

    channels = tl.arange(0, DIM)
    places = tl.arange(0, 16)
    offsets = places % 8
    tokens = first_token + offsets
    is_query = (places < 8) & (offsets < token_count)
    is_key = (places >= 8) & (offsets < token_count)
    out_pointers = out_ptr + (tokens[None, :] * HEADS + head) * DIM
    # Slot 0 is vLLM's null block. A request that has it only pads the batch of a CUDA graph.
    if slot == 0 or token_count <= 0:
        tl.store(out_pointers + channels[:, None], 0.0, is_query[None, :])
        return

    # The new tokens.
    probe_heads = tl.where(is_key, KEY_HEADS + key_head, key_head)
    probe_pointers = qkv_ptr + (tokens * qkv_stride + probe_heads * DIM)[:, None] + channels[None, :]
    probes = tl.load(probe_pointers, (is_query | is_key)[:, None], other=0).to(tl.float32)
    a = tl.load(a_ptr + tokens * a_stride + head, is_key, other=0).to(tl.float32)
    beta = tl.sigmoid(tl.load(b_ptr + tokens * b_stride + head, is_key, other=0).to(tl.float32))
    a += tl.load(dt_bias_ptr + head).to(tl.float32)
    rate = tl.exp(tl.load(a_log_ptr + head).to(tl.float32))

    # The accepted tokens since the checkpoint.
    ring_start = tl.load(ring_starts_ptr + slot * ring_starts_stride)
    accepted = tl.load(accepted_ptr + slot * accepted_stride)
    states_ptr += slot * states_stride + head * DIM * DIM
    updates_ptr += slot * updates_stride + head * RING * DIM
    keys_ptr += slot * keys_stride + key_head * RING * DIM
    decays_ptr += slot * decays_stride + head * RING
    is_old = places < accepted
    old_rows = (ring_start + places) % RING
    old_key_pointers = keys_ptr + old_rows[:, None] * DIM + channels[None, :]
    old_keys = tl.load(old_key_pointers, is_old[:, None], other=0)
    old_decays = tl.load(decays_ptr + old_rows, is_old, other=0)
    last_old_decay = tl.load(decays_ptr + (ring_start + accepted + RING - 1) % RING, accepted > 0, other=0)

    probes *= (tl.rsqrt(tl.sum(probes * probes, 1) + 1e-6) * tl.where(is_key, 1.0, scale))[:, None]
    log_decays = tl.where(is_key, -rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a))), 0)
    is_not_before = offsets[None, :] >= offsets[:, None]
    new_decays = tl.sum(tl.where(is_not_before, log_decays[:, None], 0), 0)
    old_to_now = tl.exp(tl.where(is_old, last_old_decay - old_decays, 0))
    old_weights = tl.dot(old_keys, tl.trans(probes)) * old_to_now[:, None]

    # If the new tokens overfill the window, the old ones go into the checkpoint. vLLM's runner counts on this rule.
    moves_checkpoint = accepted + token_count > WINDOW
    new_rows = (ring_start + accepted + offsets) % RING
    tl.store(decays_ptr + new_rows, new_decays + tl.where(moves_checkpoint, 0, last_old_decay), is_key)
    if head % (HEADS // KEY_HEADS) == 0:
        tl.store(keys_ptr + new_rows[:, None] * DIM + channels[None, :], probes, is_key[:, None])

    # Each new update changes its own token's output, and the outputs and updates of the later ones.
    is_same = places[None, :] == places[:, None]
    signs = tl.where(is_key, -beta, 1.0)
    new_weights = tl.dot(probes, tl.trans(probes)) * signs[None, :]
    new_weights *= tl.exp(tl.where(is_not_before & ~is_same, new_decays[None, :] - new_decays[:, None], float("-inf")))
    mixing = is_same.to(tl.float32)
    for offset in range(token_count):
        is_its_key = places == 8 + offset
        its_column = tl.sum(tl.where(is_its_key[None, :], mixing, 0), 1)
        its_weights = tl.sum(tl.where(is_its_key[:, None], new_weights, 0), 0)
        mixing += its_column[:, None] * its_weights[None, :]

    v_pointers = qkv_ptr + tokens[None, :] * qkv_stride + (2 * KEY_HEADS + head) * DIM
    for start in range(0, DIM, BLOCK_VALUES):
        values = (start + tl.arange(0, BLOCK_VALUES))[:, None]
        state = tl.load(states_ptr + values * DIM + channels[None, :])
        old_updates = tl.load(updates_ptr + old_rows[None, :] * DIM + values, is_old[None, :], other=0)
        v = tl.load(v_pointers + values, is_key[None, :], other=0).to(tl.float32)
        # What each probe reads from the state before this step, decayed up to its token, as `[values, probes]`.
        reads = tl.dot(state, tl.trans(probes)) * tl.exp(last_old_decay)
        reads = tl.dot(old_updates, old_weights, reads) * tl.exp(new_decays)[None, :]
        # A query's column becomes its output, and a key's column its update.
        results = tl.dot(signs[None, :] * (reads - v), mixing, input_precision="tf32x3")
        tl.store(out_pointers + values, results, is_query[None, :])
        tl.store(updates_ptr + new_rows[None, :] * DIM + values, results, is_key[None, :])

    if moves_checkpoint:
        # These are read again, so that they need no registers in between.
        old_keys = tl.load(old_key_pointers, is_old[:, None], other=0, cache_modifier=".cg") * old_to_now[:, None]
        for start in range(0, DIM, BLOCK_VALUES):
            values = (start + tl.arange(0, BLOCK_VALUES))[:, None]
            state_pointers = states_ptr + values * DIM + channels[None, :]
            state = tl.load(state_pointers, cache_modifier=".cg") * tl.exp(last_old_decay)
            old_updates = tl.load(updates_ptr + old_rows[None, :] * DIM + values, is_old[None, :], other=0)
            tl.store(state_pointers, tl.dot(old_updates, old_keys, state))


def verify(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    updates: Tensor,
    keys: Tensor,
    decays: Tensor,
    ring_starts: Tensor,
    accepted: Tensor,
    slots: Tensor,
    token_starts: Tensor,
    out: Tensor,
    *,
    logical_window: int,
    scale: float,
) -> None:
    """Write the new tokens' outputs to `out`, and append them to the ring buffers.

    The arguments are those of vLLM's `gdn_replayssm_verify`, and `_verify` has their shapes. The states are float32.
    """
    requests = len(token_starts) - 1
    _, heads, ring, dim = updates.shape
    by_token = (qkv, a, b)
    by_slot = (states, updates, keys, decays, ring_starts, accepted)
    _verify[heads, requests](
        *by_token,
        a_log,
        dt_bias,
        *by_slot,
        slots,
        token_starts,
        out,
        *(tensor.stride(0) for tensor in (*by_token, *by_slot, slots)),
        scale,
        WINDOW=logical_window,
        RING=ring,
        KEY_HEADS=keys.shape[1],
        HEADS=heads,
        DIM=dim,
        BLOCK_VALUES=32,
        num_warps=2,
        num_stages=2,
    )
