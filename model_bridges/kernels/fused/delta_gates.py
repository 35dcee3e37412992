"""This Triton kernel computes the delta rule's decays and betas, for which torch takes twenty launches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.fused.small_gradients import destination

ROWS = 64


@triton.jit(do_not_specialize=["tokens"])
def _gates(
    raw: tl.tensor, log_rates: tl.tensor, biases: tl.tensor, log_decay: tl.tensor, beta: tl.tensor, d_raw: tl.tensor,
    d_log_rates: tl.tensor, d_biases: tl.tensor, stride: int, tokens: int, HEADS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `log_decay` and `beta`; or, given `d_raw`, reads their gradients from there."""
    rows, heads = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask, dense = (rows < tokens) & (heads < HEADS), rows * HEADS + heads
    rates = -tl.exp(tl.load(log_rates + heads, heads < HEADS, 0).to(tl.float32))
    share = tl.sigmoid(tl.load(raw + rows * stride + heads, mask, 0).to(tl.float32))
    a = tl.load(raw + rows * stride + HEADS + heads, mask, 0).to(tl.float32)
    a += tl.load(biases + heads, heads < HEADS, 0).to(tl.float32)
    # log(1 + small) would lose the digits of a slow decay, so its series stands in.
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    if d_raw is None:
        tl.store(log_decay + dense, rates * softplus, mask)
        tl.store(beta + dense, share, mask)
    else:
        d_softplus = tl.load(log_decay + dense, mask, 0) * rates
        da, wide = d_softplus * tl.sigmoid(a), d_raw + rows * (2 * HEADS) + heads
        tl.store(wide, tl.load(beta + dense, mask, 0).to(tl.float32) * share * (1 - share), mask)
        tl.store(wide + HEADS, da, mask)
        if d_log_rates is not None:
            tl.atomic_add(d_log_rates + heads, tl.sum(d_softplus * softplus, 0)[None, :], heads < HEADS, sem="relaxed")
        if d_biases is not None:
            tl.atomic_add(d_biases + heads, tl.sum(da, 0)[None, :], heads < HEADS, sem="relaxed")


def _launch(raw: Tensor, *tensors: Tensor | None) -> None:
    tokens, heads = raw.shape[0], raw.shape[1] // 2
    assert raw.stride(1) == 1
    _gates[(-(-tokens // ROWS),)](raw, *tensors, raw.stride(0), tokens, heads, ROWS, 1 << (heads - 1).bit_length())


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, log_rates: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        shape = raw.shape[0], raw.shape[1] // 2
        log_decay, beta = raw.new_empty(shape, dtype=torch.float32), raw.new_empty(shape)
        _launch(raw, log_rates, biases, log_decay, beta, None, None, None)
        ctx.save_for_backward(raw)
        ctx.parameters = log_rates, biases
        return log_decay, beta

    @staticmethod
    def backward(ctx: Any, d_log_decay: Tensor, d_beta: Tensor) -> tuple[Tensor | None, ...]:
        (raw,), (buffers, gradients) = ctx.saved_tensors, zip(*map(destination, ctx.parameters), strict=True)
        d_raw = raw.new_empty(raw.shape)
        _launch(raw, *ctx.parameters, d_log_decay.contiguous(), d_beta.contiguous(), d_raw, *buffers)
        return d_raw, *gradients


def delta_gates(raw: Tensor, log_rates: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
    return _Gates.apply(raw, log_rates, biases)
