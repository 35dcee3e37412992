"""Gated DeltaNet's short convolution along the paths of a forest, with its SiLU and L2 norm."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.forest import Forest

TOKENS = 32
"""A program works on this many tokens of one head."""


@triton.jit
def _tile(DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(1) * DIM + tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS)[None, :] < DIM


@triton.jit
def _tap(
    x: tl.tensor, stride: int, taps: tl.tensor, rows: tl.tensor, channels: tl.tensor, real: tl.tensor, tokens: int
) -> tl.tensor:
    source = tl.load(taps + rows, rows < tokens, -1).to(tl.int64)[:, None]
    return tl.load(x + source * stride + channels, (source >= 0) & real, 0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    x: tl.tensor, weight: tl.tensor, taps: tl.tensor, out: tl.tensor, dy: tl.tensor, d_weight: tl.tensor, stride: int,
    tokens: int, NORMALISE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the output; or, given `dy`, the gradients of the convolution's sum and of the weight."""
    rows, channels, real = _tile(DIM, ROWS, COLUMNS)
    dense, mask = rows[:, None] * CHANNELS + channels, (rows < tokens)[:, None] & real
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for lag in tl.static_range(WIDTH):
        factor = tl.load(weight + lag * CHANNELS + channels, real, 0).to(tl.float32)
        total += _tap(x, stride, taps + lag * tokens, rows, channels, real, tokens) * factor
    sigmoid = tl.sigmoid(total)
    y = total * sigmoid
    if NORMALISE:
        inverse = tl.rsqrt(tl.sum(y * y, 1) + 1e-6)[:, None]
        y *= inverse
    if dy is None:
        tl.store(out + dense, y, mask)
    else:
        gradient = tl.load(dy + dense, mask, 0).to(tl.float32)
        if NORMALISE:
            gradient = (gradient - y * tl.sum(gradient * y, 1)[:, None]) * inverse
        gradient *= sigmoid * (1 + total * (1 - sigmoid))
        tl.store(out + dense, gradient, mask)
        for lag in tl.static_range(WIDTH):
            share = tl.sum(gradient * _tap(x, stride, taps + lag * tokens, rows, channels, real, tokens), 0)
            tl.store(d_weight + (tl.program_id(0) * WIDTH + lag) * CHANNELS + channels, share[None, :], real)


@triton.jit(do_not_specialize=["tokens"])
def _input_gradient(
    d_total: tl.tensor, weight: tl.tensor, taps: tl.tensor, dx: tl.tensor, tokens: int, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Covers the readers that lie just behind a token in the batch."""
    rows, channels, real = _tile(DIM, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for lag in tl.static_range(WIDTH):
        reads = tl.load(taps + lag * tokens + rows + lag, rows + lag < tokens, -1) == rows
        gradient = tl.load(d_total + (rows + lag)[:, None] * CHANNELS + channels, reads[:, None] & real, 0)
        total += gradient.to(tl.float32) * tl.load(weight + lag * CHANNELS + channels, real, 0).to(tl.float32)
    tl.store(dx + rows[:, None] * CHANNELS + channels, total, (rows < tokens)[:, None] & real)


def _geometry(x: Tensor, weight: Tensor) -> tuple[tuple[int, int], tuple[int, ...]]:
    tokens, heads, dim = x.shape
    assert x.stride(2) == 1
    assert heads == 1 or x.stride(1) == dim
    return (-(-tokens // TOKENS), heads), (heads * dim, len(weight), dim, TOKENS, 1 << (dim - 1).bit_length())


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, forest: Forest, normalise: bool) -> Tensor:
        by_lag = weight.flip(1).T.contiguous()
        grid, sizes = _geometry(x, by_lag)
        y = x.new_empty(x.shape)
        _activate[grid](x, by_lag, forest.taps, y, None, None, x.stride(0), len(x), normalise, *sizes)
        ctx.save_for_backward(x, by_lag)
        ctx.forest, ctx.normalise = forest, normalise
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, by_lag), taps = ctx.saved_tensors, ctx.forest.taps
        grid, sizes = _geometry(x, by_lag)
        d_total, dx = x.new_empty(x.shape), x.new_empty(x.shape)
        d_weight = x.new_empty(grid[0], *by_lag.shape, dtype=torch.float32)
        _activate[grid](x, by_lag, taps, d_total, dy.contiguous(), d_weight, x.stride(0), len(x), ctx.normalise, *sizes)
        _input_gradient[grid](d_total, by_lag, taps, dx, len(x), *sizes)
        if ctx.forest.far_taps.numel():
            lags, readers, sources = ctx.forest.far_taps
            shares = d_total.flatten(1).index_select(0, readers) * by_lag.index_select(0, lags)
            dx.flatten(1).index_add_(0, sources, shares)
        return dx, d_weight.sum(0).T.flip(1), None, None


def convolve(x: Tensor, weight: Tensor, forest: Forest, normalise: bool) -> Tensor:
    return _Convolve.apply(x, weight, forest, normalise)
