"""This is the delta rule over a token and its drafts, which writes one recurrent state and not one for each of them.

vLLM gives a sequence a slot for the state after each of those tokens, and goes on from the last that was accepted. Here
the first slot has its state as ever. The others only note their token's change, as `delta_rule` does, and the next pass
applies the accepted ones. So nothing else may read them, as the prefix cache would.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from megatron_rl.engines.vllm.delta_rule import advance, decay_of, normalised

ROWS = 16
"""Of a state, for each program of one warp."""


@triton.jit
def _verify(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor, log_rates: tl.tensor, biases: tl.tensor,
    states: tl.tensor, slots: tl.tensor, starts: tl.tensor, accepted: tl.tensor, output: tl.tensor, scale: float,
    A: tl.constexpr, B: tl.constexpr, STATE: tl.constexpr, SLOTS: tl.constexpr, TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps its notes in its own rows of a slot: the key, the correction of the value, then the decay."""
    head, sequence, first_row = tl.program_id(1), tl.program_id(2), tl.program_id(0) * ROWS
    rows, columns = tl.arange(0, ROWS), tl.arange(0, K)
    start, stop, kept = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(accepted + sequence)
    slots += sequence * SLOTS
    slot = tl.load(slots).to(tl.int64)
    if slot <= 0 or start == stop:  # The batch's padding.
        return
    states += (head * V + first_row) * K
    place = states + slot * STATE + rows[:, None] * K + columns[None, :]
    state = tl.load(place)
    for index in tl.static_range(1, TOKENS):
        if index < kept:
            note = states + tl.load(slots + index).to(tl.int64) * STATE
            change = tl.load(note + K + rows[:, None]) * tl.load(note + columns[None, :])
            state = state * tl.load(note + K + ROWS) + change
    tl.debug_barrier()
    for index in tl.static_range(TOKENS):
        token = start + index
        if token < stop:
            keys = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + columns
            values = (token * HEADS + head) * V + first_row + rows
            query, key = normalised(tl.load(q + keys).to(tl.float32), tl.load(k + keys).to(tl.float32), scale)
            decay = decay_of(a + token * A + head, biases + head, log_rates + head)
            beta = tl.sigmoid(tl.load(b + token * B + head).to(tl.float32))
            state, correction = advance(state, key, tl.load(v + values).to(tl.float32), decay, beta)
            tl.store(output + values, tl.sum(state * query[None, :], 1))
            if index == 0:
                tl.store(place, state)
            else:
                own = states + tl.load(slots + index).to(tl.int64) * STATE
                tl.store(own + columns, key)
                tl.store(own + K + rows, correction)
                tl.store(own + K + ROWS, decay)


def verify(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, **given: Any) -> tuple[Tensor, Tensor]:
    """It takes the arguments of vLLM's `fused_sigmoid_gating_delta_rule_update`, with states in float32."""
    q, k, v = (given[name].contiguous() for name in "qkv")
    states, slots, starts = given["initial_state"], given["ssm_state_indices"], given["cu_seqlens"]
    (heads, value_dim, key_dim), output = states.shape[1:], v.new_empty(v.shape)
    rows = min(ROWS, value_dim)
    _verify[value_dim // rows, heads, len(starts) - 1](
        *(q, k, v, a, b, A_log, dt_bias, states, slots, starts, given["num_accepted_tokens"], output, key_dim**-0.5),
        *(tensor.stride(0) for tensor in (a, b, states, slots)),
        *(slots.shape[1], k.shape[2], heads, key_dim, value_dim, rows),
        num_warps=1,
    )
    return output, states
