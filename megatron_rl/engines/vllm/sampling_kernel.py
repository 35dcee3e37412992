"""Triton kernels that sample a token and take its log-prob in one pass over the logits.

vLLM's sampler makes several passes in float32. With 248,320 tokens, those are a large part of a small model's step.

The vocabulary is cut into blocks. The first kernel takes each block's logsumexp. The second draws a block by its share
of the probability, and then a token in that block. Both draws use the Gumbel-max trick.

With top-p or top-k, a third kernel samples among a row's likeliest tokens alone.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 4096


@triton.jit
def _gumbel_noise(seed: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    uniform = tl.maximum(tl.rand(seed, offsets), 1e-20)
    return -tl.log(-tl.log(uniform))


@triton.jit
def _logsumexp(values: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(values), -1e30)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _block_logsumexp_kernel(
    logits: tl.tensor,
    block_sums: tl.tensor,
    row_stride: int,
    inverse_temperature: float,
    VOCAB: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write the logsumexp of one block of one row of `logits [rows, VOCAB]` to `block_sums [rows, blocks]`."""
    row = tl.program_id(0)
    block = tl.program_id(1)
    tokens = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    values = tl.load(logits + row.to(tl.int64) * row_stride + tokens, mask=tokens < VOCAB, other=-1e30)
    scaled = values.to(tl.float32) * inverse_temperature
    tl.store(block_sums + row * tl.num_programs(1) + block, _logsumexp(scaled))


@triton.jit(do_not_specialize=["seed"])
def _draw_kernel(
    logits: tl.tensor,
    block_sums: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    forced: tl.tensor | None,
    row_stride: int,
    inverse_temperature: float,
    seed: tl.int64,
    VOCAB: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Draw one row's token, and write it and its log-prob to `tokens [rows]` and `logprobs [rows]`."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * row_stride
    first_draw = row * (BLOCK_SIZE + PADDED_BLOCKS)

    blocks = tl.arange(0, PADDED_BLOCKS)
    sums = tl.load(block_sums + row * BLOCKS + blocks, mask=blocks < BLOCKS, other=float("-inf"))
    block = tl.argmax(sums + _gumbel_noise(seed, first_draw + BLOCK_SIZE + blocks), 0)
    # This bound and the next matter only where the logits are NaN, which the log-prob then reports.
    start = tl.minimum(block, BLOCKS - 1) * BLOCK_SIZE

    offsets = tl.arange(0, BLOCK_SIZE)
    values = tl.load(logits + start + offsets, mask=start + offsets < VOCAB, other=-1e30)
    scaled = values.to(tl.float32) * inverse_temperature
    offset = tl.argmax(scaled + _gumbel_noise(seed, first_draw + offsets), 0)
    token = tl.minimum(start + offset, VOCAB - 1)
    if forced is not None:
        forced_token = tl.load(forced + row)
        token = tl.where(forced_token >= 0, forced_token, token)

    token_logit = tl.load(logits + token).to(tl.float32) * inverse_temperature
    tl.store(tokens + row, token)
    tl.store(logprobs + row, token_logit - _logsumexp(sums))


@triton.jit(do_not_specialize=["top_k", "seed"])
def _draw_truncated_kernel(
    top_logits: tl.tensor,
    top_ids: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    inverse_temperature: float,
    top_k: int,
    top_p: float,
    seed: tl.int64,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Draw one row's token from `top_logits [rows, WIDTH]`, and write that row of `ids` and `logprobs`."""
    row = tl.program_id(0)
    top_logits += row * WIDTH
    top_ids += row * WIDTH
    ids += row * (1 + WIDTH)
    logprobs += row * (1 + WIDTH)
    ranks = tl.arange(0, PADDED_WIDTH)
    exists = ranks < WIDTH

    values = tl.load(top_logits + ranks, mask=exists & (ranks < top_k), other=float("-inf"))
    scaled = values.to(tl.float32) * inverse_temperature
    probabilities = tl.exp(scaled - _logsumexp(scaled))
    mass_before = tl.cumsum(probabilities, 0) - probabilities
    # With a top-p of 1, rounding must not drop the last tokens.
    is_dropped = (mass_before >= top_p) & (top_p < 1.0)
    scaled = tl.where(is_dropped, float("-inf"), scaled)
    top_logprobs = scaled - _logsumexp(scaled)

    noise = _gumbel_noise(seed, row * PADDED_WIDTH + ranks)
    # This bound matters only where the logits are NaN, which the log-prob then reports.
    drawn = tl.minimum(tl.argmax(scaled + noise, 0), WIDTH - 1)
    tl.store(ids, tl.load(top_ids + drawn))
    tl.store(logprobs, tl.sum(tl.where(ranks == drawn, top_logprobs, 0.0)))
    tl.store(ids + 1 + ranks, tl.load(top_ids + ranks, mask=exists), mask=exists)
    tl.store(logprobs + 1 + ranks, top_logprobs, mask=exists)


def sample(
    logits: Tensor, temperature: float, block_size: int = BLOCK_SIZE, *, forced: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sample from `logits [rows, vocab]`. Return the tokens and their log-probs, both `[rows, 1]`.

    Where `forced [rows]` is not negative, that token is returned with its log-prob, in place of a sampled one.
    """
    block_sums = _block_logsumexp(logits, temperature, block_size)
    rows, blocks = block_sums.shape
    tokens = logits.new_empty(rows, 1, dtype=torch.int32)
    logprobs = logits.new_empty(rows, 1, dtype=torch.float32)
    _draw_kernel[(rows,)](
        logits,
        block_sums,
        tokens,
        logprobs,
        forced,
        row_stride=logits.stride(0),
        inverse_temperature=1 / temperature,
        seed=_next_seed(),
        VOCAB=logits.shape[1],
        BLOCK_SIZE=block_size,
        BLOCKS=blocks,
        PADDED_BLOCKS=triton.next_power_of_2(blocks),
        num_warps=16,
    )
    return tokens, logprobs


def sample_truncated(
    top_logits: Tensor, top_ids: Tensor, temperature: float, *, top_k: int, top_p: float
) -> tuple[Tensor, Tensor]:
    """Sample with top-k and then top-p, from each row's n likeliest tokens. Those are `[rows, n]`, likeliest first.

    Return token ids and log-probs, both `[rows, 1 + n]`: the sampled token, and then the given ones. The log-probs are
    normalised over the kept tokens, and are -inf for the others.
    """
    rows, width = top_logits.shape
    ids = top_logits.new_empty(rows, 1 + width, dtype=torch.int32)
    logprobs = top_logits.new_empty(rows, 1 + width, dtype=torch.float32)
    _draw_truncated_kernel[(rows,)](
        top_logits.contiguous(),
        top_ids.contiguous(),
        ids,
        logprobs,
        inverse_temperature=1 / temperature,
        top_k=top_k,
        top_p=top_p,
        seed=_next_seed(),
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
    )
    return ids, logprobs


def _next_seed() -> int:
    """Draw from NumPy's global generator, which each weight sync seeds alike on all of an engine's workers."""
    return int(np.random.randint(1 << 32, 1 << 62))


def _block_logsumexp(logits: Tensor, temperature: float, block_size: int) -> Tensor:
    """Return the logsumexp of each block of `logits / temperature`, as `[rows, blocks]`."""
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, block_size)
    block_sums = logits.new_empty(rows, blocks, dtype=torch.float32)
    _block_logsumexp_kernel[rows, blocks](
        logits,
        block_sums,
        row_stride=logits.stride(0),
        inverse_temperature=1 / temperature,
        VOCAB=vocab,
        BLOCK_SIZE=block_size,
    )
    return block_sums
