"""This kernel samples a token and takes its log-prob in one pass over the logits.

vLLM's sampler makes eight passes in float32, which at 248,320 tokens is a large part of a small model's step.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192


@triton.jit
def _gumbel(seed: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return -tl.log(-tl.log(tl.maximum(tl.rand(seed, offsets), 1e-20)))


@triton.jit(do_not_specialize=["seed"])
def _sample(
    logits: tl.tensor, temperatures: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, stride: int, seed: tl.int64,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Draws a block by its share of the probability, then a token in that block."""
    row, inside = tl.program_id(0), tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * stride
    scale, draws = 1 / tl.load(temperatures + row), row * (BLOCK + VOCAB // BLOCK + 1)
    normaliser, best, chosen = -1e30, -1e30, 0
    for start in range(0, VOCAB, BLOCK):
        z = tl.load(logits + start + inside, start + inside < VOCAB, -1e30).to(tl.float32) * scale
        peak = tl.maximum(tl.max(z), -1e30)
        mass = peak + tl.log(tl.sum(tl.exp(z - peak)))
        score = mass + _gumbel(seed, draws + BLOCK + start // BLOCK)
        chosen, best = tl.where(score > best, start, chosen), tl.maximum(score, best)
        normaliser = tl.maximum(normaliser, mass) + tl.log(1 + tl.exp(-tl.abs(normaliser - mass)))
    z = tl.load(logits + chosen + inside, chosen + inside < VOCAB, -1e30).to(tl.float32) * scale
    token = chosen + tl.argmax(z + _gumbel(seed, draws + inside), 0)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) * scale - normaliser)


def sample(logits: Tensor, temperatures: Tensor, block: int = BLOCK) -> tuple[Tensor, Tensor]:
    """`[rows, vocab]` and `[rows]` -> tokens and their log-probs, `[rows, 1]`. NumPy's global generator seeds it."""
    rows, vocab = logits.shape
    tokens, logprobs = (logits.new_empty(rows, 1, dtype=dtype) for dtype in (torch.int32, torch.float32))
    seed = int(np.random.randint(1 << 32, 1 << 62))
    _sample[(rows,)](logits, temperatures, tokens, logprobs, logits.stride(0), seed, vocab, block, num_warps=16)
    return tokens, logprobs
