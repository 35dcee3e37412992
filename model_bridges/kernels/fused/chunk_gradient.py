"""This Triton kernel computes the gradients of the delta rule's inputs within each chunk, given those of its states.

A chunk's writes solve `X = beta * (v - decay * k @ h - L @ X)`, where `L` is the lower triangle of the decayed
`k @ k.T`. Differentiating that equation needs only one product with its inverse `A`, and no gradient of `A` itself.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels import patches

MOST_HEAD_DIM = 128
"""A program holds its chunk's values whole, and one of `state_gradient` its keys."""
KEYS = 32
STAGES = 3 if patches.is_hopper() else 2
"""Two programs fit a Hopper's shared memory, and one an Ada's."""


@triton.jit
def _chunk_gradients(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, solved: tl.tensor, writes: tl.tensor, h: tl.tensor,
    do: tl.tensor, d_writes: tl.tensor, dh: tl.tensor, dq: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    d_log_decay: tl.tensor, d_beta: tl.tensor, offsets: tl.tensor, table: tl.tensor, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    chunk, key_head = (tl.program_id(0) // KEY_HEADS).to(tl.int64), tl.program_id(0) % KEY_HEADS
    segment = tl.load(table + 2 * chunk)
    first = tl.load(offsets + segment) + tl.load(table + 2 * chunk + 1) * CHUNK
    count, rows = tl.minimum(tl.load(offsets + segment + 1) - first, CHUNK), tl.arange(0, CHUNK)
    real, values = rows < count, tl.arange(0, VALUES)[None, :]
    dtype: tl.constexpr = q.dtype.element_ty
    first_key = (first.to(tl.int64) * KEY_HEADS + key_head) * KEY_DIM
    # Addresses that were hoisted from the loops would take the accumulators' registers.
    for member in tl.range(HEADS // KEY_HEADS, disable_licm=True):
        head = key_head * (HEADS // KEY_HEADS) + member
        row, state = first.to(tl.int64) * HEADS + head, (chunk * HEADS + head) * KEY_DIM * VALUE_DIM
        wide, is_value = rows[:, None] * HEADS * VALUE_DIM + values, real[:, None] & (values < VALUE_DIM)
        last = tl.load(g + row + (count - 1) * HEADS)
        since = tl.where(real, tl.load(g + row + rows * HEADS, real, 0), last)
        share = tl.load(beta + row + rows * HEADS, real, 0).to(tl.float32)
        inverse = tl.load(solved + row * CHUNK + rows[:, None] * HEADS * CHUNK + rows[None, :], real[:, None], 0)
        d_written = tl.load(d_writes + row * VALUE_DIM + wide, is_value, 0)
        written = tl.load(writes + row * VALUE_DIM + wide, is_value, 0)
        d_read = tl.load(do + row * VALUE_DIM + wide, is_value, 0)

        d_side = tl.dot(inverse.T, d_written)
        tl.store(dv + row * VALUE_DIM + wide, d_side * share[:, None], is_value)
        d_side = d_side.to(dtype)
        pairs, lag = tl.dot(d_side, written.T), rows[:, None] - rows[None, :]
        # A write is proportional to its beta.
        d_share = tl.sum(tl.where(lag == 0, pairs, 0), 1) / tl.maximum(share, 1e-30)
        tl.store(d_beta + row + rows * HEADS, d_share, real)
        between = tl.where(lag >= 0, tl.exp2(since[:, None] - since[None, :]), 0)
        d_overlaps = tl.where(lag > 0, -share[:, None] * pairs * between, 0).to(dtype)
        d_scores = (tl.dot(d_read, written.T) * between * KEY_DIM**-0.5).to(dtype)

        # A token's decay scales what it reads, and divides what it writes.
        d_since, d_last = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
        kept = tl.zeros([KEYS], tl.float32)
        for start in tl.range(0, KEY_DIM, KEYS, disable_licm=True):
            keys = start + tl.arange(0, KEYS)
            narrow, is_key = rows[:, None] * KEY_HEADS * KEY_DIM + keys[None, :], real[:, None] & (keys < KEY_DIM)
            cells, is_cell = keys[:, None] * VALUE_DIM + values, (keys < KEY_DIM)[:, None] & (values < VALUE_DIM)
            query, key = tl.load(q + first_key + narrow, is_key, 0), tl.load(k + first_key + narrow, is_key, 0)
            before, d_after = tl.load(h + state + cells, is_cell, 0), tl.load(dh + state + cells, is_cell, 0)
            kept += tl.sum(before.to(tl.float32) * d_after, 1)
            d_query = tl.dot(d_scores, key, tl.dot(d_read, before.T) * (tl.exp2(since) * KEY_DIM**-0.5)[:, None])
            d_since += tl.sum(query * d_query, 1)
            _add(dq + first_key + narrow, d_query, is_key, member)
            as_writer = tl.dot(written, d_after.T) * tl.exp2(last - since)[:, None]
            d_last += tl.sum(key * as_writer, 1)
            as_writer = tl.dot(d_overlaps.T, key, tl.dot(d_scores.T, query, as_writer))
            as_reader = tl.dot(d_overlaps, key, tl.dot(d_side, before.T) * (-share * tl.exp2(since))[:, None])
            d_since += tl.sum(key * (as_reader - as_writer), 1)
            _add(dk + first_key + narrow, as_reader + as_writer, is_key, member)
        total = tl.sum(tl.where(lag >= 0, d_since[:, None], 0), 0) + tl.sum(d_last) + tl.exp2(last) * tl.sum(kept)
        tl.store(d_log_decay + row + rows * HEADS, total, real)
        tl.debug_barrier()


@triton.jit
def _add(place: tl.tensor, term: tl.tensor, mask: tl.tensor, member: tl.tensor) -> None:
    """The value heads that share a key head add up its gradient, in turn."""
    term = term.to(place.dtype.element_ty)
    if member > 0:
        tl.atomic_add(place, term, mask, sem="relaxed")
    else:
        tl.store(place, term, mask)


def gradients(
    q: Tensor, k: Tensor, g: Tensor, beta: Tensor, solved: Tensor, writes: Tensor, h: Tensor, do: Tensor,
    d_writes: Tensor, dh: Tensor, offsets: Tensor, table: Tensor,
) -> list[Tensor]:  # fmt: skip
    """Of q, k, v, the log decay and beta, without FLA's batch dimension. The names are those of `tree`."""
    (*_, key_heads, key_dim), (*_, heads, value_dim) = k.shape, do.shape
    results = [x.new_empty(x.shape[1:]) for x in (q, k, do, g, beta)]
    keys, values = (max(16, 1 << (size - 1).bit_length()) for size in (key_dim, value_dim))
    sizes = key_heads, heads, key_dim, value_dim, solved.shape[-1], min(KEYS, keys), values
    given = q, k, g, beta, solved, writes, h, do, d_writes, dh
    _chunk_gradients[(len(table) * key_heads,)](*given, *results, offsets, table, *sizes, num_stages=STAGES)
    return results
