"""These Triton kernels make the output head's two passes over a chunk of logits, `[rows, vocab]`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _statistics(
    logits: tl.tensor, normaliser: tl.tensor, mean: tl.tensor, scale: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak, mass, moment = -1e30, 0.0, 0.0
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.load(logits + row * VOCAB + columns, columns < VOCAB, -1e30).to(tl.float32) * scale
        higher = tl.maximum(peak, tl.max(z))
        shrink, weights = tl.exp(peak - higher), tl.exp(z - higher)
        peak, mass, moment = higher, mass * shrink + tl.sum(weights), moment * shrink + tl.sum(weights * z)
    tl.store(normaliser + row, peak + tl.log(mass))
    tl.store(mean + row, moment / mass)


def softmax_statistics(logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    normaliser, mean = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    _statistics[(len(logits),)](logits, normaliser, mean, scale, logits.shape[1], BLOCK)
    return normaliser, mean


@triton.jit(do_not_specialize_on_alignment=["targets", "normaliser", "mean", "d_logprob", "d_entropy"])
def _gradient(
    logits: tl.tensor, targets: tl.tensor, normaliser: tl.tensor, mean: tl.tensor, d_logprob: tl.tensor,
    d_entropy: tl.tensor, scale: float, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(logits + row * VOCAB + columns, columns < VOCAB, 0).to(tl.float32) * scale
    pull = tl.load(d_logprob + row)
    gradient = tl.exp(z - tl.load(normaliser + row)) * (tl.load(d_entropy + row) * (tl.load(mean + row) - z) - pull)
    gradient += tl.where(columns == tl.load(targets + row), pull, 0.0)
    tl.store(logits + row * VOCAB + columns, gradient * scale, columns < VOCAB)


def softmax_gradient(
    logits: Tensor,
    scale: float,
    targets: Tensor,
    normaliser: Tensor,
    mean: Tensor,
    d_logprob: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    rows, vocab = logits.shape
    vectors = (x.contiguous() for x in (targets, normaliser, mean, d_logprob, d_entropy))
    _gradient[(-(-vocab // BLOCK), rows)](logits, *vectors, scale, vocab, BLOCK)
    return logits
