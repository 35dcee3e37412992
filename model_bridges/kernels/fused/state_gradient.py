"""This Triton kernel carries the gradient of the delta rule's state back through each segment, a chunk at a time.

The decays scale the outputs' gradient and not the queries, so that every product stays in bf16.
"""

import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.fused.chunk_gradient import STAGES

VALUES = 32
"""The state's columns in one program. So few keep the GPU full when a batch has a single sequence."""


@triton.jit(do_not_specialize=["has_ends", "has_starts"])
def _state_gradients(
    q: tl.tensor, k: tl.tensor, w: tl.tensor, g: tl.tensor, do: tl.tensor, dh: tl.tensor, d_writes: tl.tensor,
    offsets: tl.tensor, first_chunks: tl.tensor, d_ends: tl.tensor, d_starts: tl.tensor, has_ends: int, has_starts: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    parts: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    segment, head = tl.program_id(0) // parts // HEADS, tl.program_id(0) // parts % HEADS
    start, stop = tl.load(offsets + segment), tl.load(offsets + segment + 1)
    first_chunk, chunks = tl.load(first_chunks + segment), (stop - start + CHUNK - 1) // CHUNK
    rows, keys = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    values = tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)[None, :]
    dtype: tl.constexpr = q.dtype.element_ty
    cells, is_cell = keys[:, None] * VALUE_DIM + values, (keys < KEY_DIM)[:, None] & (values < VALUE_DIM)
    own = (segment * HEADS + head).to(tl.int64) * KEY_DIM * VALUE_DIM + cells
    d_state = tl.load(d_ends + own, is_cell & (has_ends != 0), 0)
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        first, count = (start + chunk * CHUNK).to(tl.int64), tl.minimum(stop - start - chunk * CHUNK, CHUNK)
        real, row = (rows < count)[:, None], first * HEADS + head
        is_key, is_value = real & (keys < KEY_DIM)[None, :], real & (values < VALUE_DIM)
        first_key = (first * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM
        narrow, wide = rows[:, None] * KEY_HEADS * KEY_DIM + keys[None, :], rows[:, None] * HEADS * VALUE_DIM + values
        query, key = tl.load(q + first_key + narrow, is_key, 0), tl.load(k + first_key + narrow, is_key, 0)
        solved_key = tl.load(w + row * KEY_DIM + (rows[:, None] * HEADS * KEY_DIM + keys[None, :]), is_key, 0)
        d_read = tl.load(do + row * VALUE_DIM + wide, is_value, 0)
        last, since = tl.load(g + row + (count - 1) * HEADS), tl.load(g + row + tl.minimum(rows, count - 1) * HEADS)

        d_after = d_state.to(dtype)
        tl.store(dh + ((first_chunk + chunk) * HEADS + head) * KEY_DIM * VALUE_DIM + cells, d_after, is_cell)
        # A write is read through the next chunk's state, and by the later tokens of its own chunk.
        d_written = tl.dot(key, d_after) * tl.exp2(last - since)[:, None]
        between = tl.where(rows[:, None] <= rows[None, :], tl.exp2(since[None, :] - since[:, None]), 0)
        d_written = tl.dot((tl.dot(key, query.T) * between * KEY_DIM**-0.5).to(dtype), d_read, d_written)
        tl.store(d_writes + row * VALUE_DIM + wide, d_written, is_value)
        decayed = (d_read * (tl.exp2(since) * KEY_DIM**-0.5)[:, None]).to(dtype)
        d_state = tl.dot(solved_key.T, (-d_written).to(dtype), tl.dot(query.T, decayed, d_state * tl.exp2(last)))
    tl.store(d_starts + own, d_state, is_cell & (has_starts != 0))


def carry_back(
    q: Tensor, k: Tensor, w: Tensor, g: Tensor, do: Tensor, dh: Tensor, d_writes: Tensor, offsets: Tensor,
    first_chunks: Tensor, d_ends: Tensor | None, d_starts: Tensor | None, chunk: int,
) -> None:  # fmt: skip
    """Fill `dh`, `d_writes` and `d_starts` for one level's segments. The names are those of `tree`."""
    (*_, key_heads, key_dim), (*_, heads, value_dim) = k.shape, do.shape
    sizes = key_heads, heads, key_dim, value_dim, chunk, max(16, 1 << (key_dim - 1).bit_length()), VALUES, STAGES
    # `g` stands in for what is missing, and is masked, so that one compilation serves all levels.
    edges = [g if x is None else x for x in (d_ends, d_starts)] + [int(x is not None) for x in (d_ends, d_starts)]
    programs = (offsets.shape[0] - 1) * heads * -(-value_dim // VALUES)
    _state_gradients[(programs,)](q, k, w, g, do, dh, d_writes, offsets, first_chunks, *edges, *sizes)
