"""This is the delta rule's decoding step, which writes a recurrent state back only every few tokens.

Reading and writing the states is half of a large batch's step. A token changes a state by a decay and one outer
product, so in between those are noted, and applied again after each read. The result is the same. The last step of a
trip (`multi_step`) always writes, so vLLM never sees a state that is behind.
"""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PERIOD = 4
"""Steps from one write to the next."""
LEAST_SEQUENCES = 16
"""Below this a step waits for the kernel's latency, which the notes add to."""
ROWS = 8
"""Of a state, for each program of one warp. On an H200 that is the fastest from 64 sequences on."""


@triton.jit
def decay_of(a: tl.tensor, bias: tl.tensor, log_rate: tl.tensor) -> tl.tensor:
    """They point to one token's and one head's values."""
    x = tl.load(a).to(tl.float32) + tl.load(bias).to(tl.float32)
    return tl.exp(-tl.exp(tl.load(log_rate).to(tl.float32)) * tl.where(x > 20, x, tl.log(1 + tl.exp(x))))


@triton.jit
def normalised(q: tl.tensor, k: tl.tensor, scale: float) -> tl.tuple:
    return q * scale * tl.rsqrt(tl.sum(q * q) + 1e-6), k * tl.rsqrt(tl.sum(k * k) + 1e-6)


@triton.jit
def advance(state: tl.tensor, k: tl.tensor, v: tl.tensor, decay: tl.tensor, beta: tl.tensor) -> tl.tuple:
    """Some rows of a state after one more token, and the correction of its value."""
    state *= decay
    correction = beta * (v - tl.sum(state * k[None, :], 1))
    return state + correction[:, None] * k[None, :], correction


@triton.jit
def _step(
    qkv: tl.tensor, a: tl.tensor, b: tl.tensor, log_rates: tl.tensor, biases: tl.tensor, states: tl.tensor,
    slots: tl.tensor, notes: tl.tensor, phase: tl.tensor, output: tl.tensor, scale: float,
    QKV: tl.constexpr, A: tl.constexpr, B: tl.constexpr, STATE: tl.constexpr, SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr,
    NOTES: tl.constexpr, NOTE: tl.constexpr,
) -> None:  # fmt: skip
    """A state is `[V, K]`. A note holds the key, then the correction of the value, then the decay."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, K)
    output += (sequence * HEADS + head) * V
    slot = tl.load(slots + sequence * SLOT).to(tl.int64)
    if slot <= 0:  # The batch's padding.
        tl.store(output + rows, tl.zeros([ROWS], output.dtype.element_ty))
        return
    place = states + slot * STATE + (head * V + rows[:, None]) * K + columns[None, :]
    state, code = tl.load(place).to(tl.float32), tl.load(phase)
    qkv, key_head = qkv + sequence * QKV, head // (HEADS // KEY_HEADS)
    q = tl.load(qkv + key_head * K + columns).to(tl.float32)
    k = tl.load(qkv + (KEY_HEADS + key_head) * K + columns).to(tl.float32)
    v = tl.load(qkv + 2 * KEY_HEADS * K + head * V + rows).to(tl.float32)
    decay = decay_of(a + sequence * A + head, biases + head, log_rates + head)
    beta = tl.sigmoid(tl.load(b + sequence * B + head).to(tl.float32))
    q, k = normalised(q, k, scale)
    notes += (sequence * HEADS + head) * NOTES * NOTE
    for index in tl.static_range(NOTES):
        if index < code // 2:
            note = notes + index * NOTE
            state = state * tl.load(note + K + V) + tl.load(note + K + rows[:, None]) * tl.load(note + columns[None, :])
    state, correction = advance(state, k, v, decay, beta)
    tl.store(output + rows, tl.sum(state * q[None, :], 1))
    if code % 2 == 0:
        tl.store(place, state)
    else:
        notes += code // 2 * NOTE
        tl.store(notes + K + rows, correction)
        if tl.program_id(0) == 0:
            tl.store(notes + columns, k)
            tl.store(notes + K + V, decay)


class DeferredStates:
    """It is called in place of vLLM's `fused_recurrent_gated_delta_rule_packed_decode`, under the same names."""

    def __init__(self, log_rates: Iterable[Tensor], sequences: int, key_dim: int, value_dim: int) -> None:
        """Each layer is known by its `A_log`."""
        shape = PERIOD - 1, key_dim + value_dim + 16
        self._notes = {id(own): own.new_empty(sequences, len(own), *shape, dtype=torch.float32) for own in log_rates}
        self._phase = next(iter(self._notes.values())).new_zeros(1, dtype=torch.int32)
        """Twice the number of notes, plus one if this step adds to them. It is on the device, for CUDA graphs."""

    def announce(self, step: int, steps: int, sequences: int) -> None:
        """Before each of a trip's `steps`."""
        noted = step % PERIOD
        defers = noted < PERIOD - 1 and step < steps - 1
        self._phase.fill_(2 * noted + defers if sequences >= LEAST_SEQUENCES else 0)

    def __call__(self, mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, **given: Any) -> None:
        states, slots, notes = given["initial_state"], given["ssm_state_indices"], self._notes[id(A_log)]
        (heads, value_dim, key_dim), sequences = states.shape[1:], len(mixed_qkv)
        key_heads = (mixed_qkv.shape[1] - heads * value_dim) // (2 * key_dim)
        rows = min(ROWS, value_dim)
        _step[value_dim // rows, heads, sequences](
            *(mixed_qkv, a, b, A_log, dt_bias, states, slots, notes, self._phase, given["out"], given["scale"]),
            *(tensor.stride(0) for tensor in (mixed_qkv, a, b, states, slots)),
            *(key_heads, heads, key_dim, value_dim, rows, *notes.shape[2:]),
            num_warps=1,
        )
