"""Triton kernels that sample a token and take its log-prob in one pass over the logits.

vLLM's sampler makes several passes in float32. With 248,320 tokens, those are a large part of a small model's step.

The vocabulary is cut into blocks. The first kernel takes each block's logsumexp. The second draws a block by its share
of the probability, and then a token in that block. Both draws use the Gumbel-max trick.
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


def sample(
    logits: Tensor, temperature: float, block_size: int = BLOCK_SIZE, *, forced: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sample from `logits [rows, vocab]`. Return the tokens and their log-probs, both `[rows, 1]`.

    Where `forced [rows]` is not negative, that token is returned with its log-prob, in place of a sampled one.

    The seed comes from NumPy's global generator, which each weight sync seeds alike on all of an engine's workers.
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
        seed=int(np.random.randint(1 << 32, 1 << 62)),
        VOCAB=logits.shape[1],
        BLOCK_SIZE=block_size,
        BLOCKS=blocks,
        PADDED_BLOCKS=triton.next_power_of_2(blocks),
        num_warps=16,
    )
    return tokens, logprobs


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
