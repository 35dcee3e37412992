"""These kernels sample a token and take its log-prob in one pass over the logits.

vLLM's sampler makes eight passes in float32, which at 248,320 tokens is a large part of a small model's step.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _gumbel(seed: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return -tl.log(-tl.log(tl.maximum(tl.rand(seed, offsets), 1e-20)))


@triton.jit
def _logsumexp(z: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(z), -1e30)
    return peak + tl.log(tl.sum(tl.exp(z - peak)))


@triton.jit
def _weigh_blocks(
    logits: tl.tensor, temperatures: tl.tensor, masses: tl.tensor, stride: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(logits + row.to(tl.int64) * stride + tokens, tokens < VOCAB, -1e30).to(tl.float32)
    tl.store(masses + row * tl.num_programs(1) + block, _logsumexp(z * (1 / tl.load(temperatures + row))))


@triton.jit(do_not_specialize=["seed"])
def _draw(
    logits: tl.tensor, temperatures: tl.tensor, masses: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, stride: int,
    seed: tl.int64, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Draws a block by its share of the probability, then a token in that block."""
    row, inside, blocks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, PADDED)
    logits += row.to(tl.int64) * stride
    scale, draws = 1 / tl.load(temperatures + row), row * (BLOCK + PADDED)
    mass = tl.load(masses + row * BLOCKS + blocks, blocks < BLOCKS, float("-inf"))
    # The bounds matter only where the logits are NaN, which the log-prob then reports.
    start = tl.minimum(tl.argmax(mass + _gumbel(seed, draws + BLOCK + blocks), 0), BLOCKS - 1) * BLOCK
    z = tl.load(logits + start + inside, start + inside < VOCAB, -1e30).to(tl.float32) * scale
    token = tl.minimum(start + tl.argmax(z + _gumbel(seed, draws + inside), 0), VOCAB - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) * scale - _logsumexp(mass))


def sample(logits: Tensor, temperatures: Tensor, block: int = BLOCK) -> tuple[Tensor, Tensor]:
    """`[rows, vocab]` and `[rows]` -> tokens and their log-probs, `[rows, 1]`. NumPy's global generator seeds it."""
    masses, seed = _masses(logits, temperatures, block), int(np.random.randint(1 << 32, 1 << 62))
    rows, blocks = masses.shape
    tokens, logprobs = (logits.new_empty(rows, 1, dtype=dtype) for dtype in (torch.int32, torch.float32))
    sizes = logits.shape[1], block, blocks, triton.next_power_of_2(blocks)
    _draw[(rows,)](logits, temperatures, masses, tokens, logprobs, logits.stride(0), seed, *sizes, num_warps=16)
    return tokens, logprobs


def normalisers(logits: Tensor) -> Tensor:
    """`[rows, vocab]` -> each row's logsumexp, `[rows, 1]`."""
    return _masses(logits, logits.new_ones(len(logits), dtype=torch.float32), BLOCK).logsumexp(1, keepdim=True)


def _masses(logits: Tensor, temperatures: Tensor, block: int) -> Tensor:
    """Each block's logsumexp, `[rows, blocks]`."""
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, block)
    masses = logits.new_empty(rows, blocks, dtype=torch.float32)
    _weigh_blocks[rows, blocks](logits, temperatures, masses, logits.stride(0), vocab, block)
    return masses
