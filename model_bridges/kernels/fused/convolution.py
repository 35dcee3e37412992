# Triton would evaluate the annotations that its growing tuples need.
# mypy: disable-error-code="assignment"
"""These kernels run Gated DeltaNet's short convolution along a prefix tree's paths, with its SiLU and L2 norm."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.prefix_tree import PrefixTreeBatch

ROWS = 2
SPAN = 32
"""A program works on this many tokens of one head, `ROWS` at a time, and adds up the weight's gradient just once."""
LAUNCH = {"num_warps": 1}


@triton.jit
def _head(weight: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's channels, which of them exist, and their factors by lag."""
    channels, real = tl.program_id(1) * DIM + tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS)[None, :] < DIM
    factors = ()
    for lag in tl.static_range(WIDTH):
        factors += (tl.load(weight + channels * WIDTH + WIDTH - 1 - lag, real, 0).to(tl.float32),)
    return channels, real, factors


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    x: tl.tensor, weight: tl.tensor, taps: tl.tensor, out: tl.tensor, dy: tl.tensor, d_weight: tl.tensor, stride: int,
    tokens: int, NORMALISE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the output; or, given `dy`, the gradients of the convolution's sum and of the weight."""
    channels, real, factors = _head(weight, WIDTH, DIM, COLUMNS)
    shares = ()
    for _lag in tl.static_range(WIDTH):
        shares += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    for first in range(0, SPAN, ROWS):
        rows = (tl.program_id(0) * SPAN + first + tl.arange(0, ROWS))[:, None]
        dense, mask = rows.to(tl.int64) * CHANNELS + channels, (rows < tokens) & real
        inputs, total = (), tl.zeros([ROWS, COLUMNS], tl.float32)
        for lag in tl.static_range(WIDTH):
            source = tl.load(taps + lag * tokens + rows, rows < tokens, -1).to(tl.int64)
            inputs += (tl.load(x + source * stride + channels, (source >= 0) & real, 0).to(tl.float32),)
            total += inputs[lag] * factors[lag]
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
            added = ()
            for lag in tl.static_range(WIDTH):
                added += (shares[lag] + gradient * inputs[lag],)
            shares = added
    if dy is not None:
        for lag in tl.static_range(WIDTH):
            place = (tl.program_id(0) * CHANNELS + channels) * WIDTH + WIDTH - 1 - lag
            tl.store(d_weight + place, tl.sum(shares[lag], 0)[None, :], real)


@triton.jit(do_not_specialize=["tokens"])
def _input_gradient(
    d_total: tl.tensor, weight: tl.tensor, taps: tl.tensor, dx: tl.tensor, tokens: int, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the input's gradient from the readers just behind a token in the batch. The caller adds `far_taps`."""
    channels, real, factors = _head(weight, WIDTH, DIM, COLUMNS)
    for first in range(0, SPAN, 2 * ROWS):
        rows = (tl.program_id(0) * SPAN + first + tl.arange(0, 2 * ROWS)).to(tl.int64)[:, None]
        total = tl.zeros([2 * ROWS, COLUMNS], tl.float32)
        for lag in tl.static_range(WIDTH):
            inside = rows + lag < tokens
            reads = tl.load(taps + lag * tokens + rows + lag, inside, -1) == rows
            gradient = tl.load(d_total + (rows + lag) * CHANNELS + channels, inside & real, 0).to(tl.float32)
            total += tl.where(reads, gradient, 0) * factors[lag]
        tl.store(dx + rows * CHANNELS + channels, total, (rows < tokens) & real)


def _geometry(x: Tensor, weight: Tensor) -> tuple[tuple[int, int], tuple[int, ...]]:
    tokens, heads, dim = x.shape
    assert x.stride(2) == 1
    assert heads == 1 or x.stride(1) == dim
    return (-(-tokens // SPAN), heads), (heads * dim, weight.shape[1], dim, 1 << (dim - 1).bit_length(), ROWS, SPAN)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, forest: PrefixTreeBatch, normalise: bool) -> Tensor:
        (grid, sizes), y = _geometry(x, weight), x.new_empty(x.shape)
        _activate[grid](x, weight, forest.taps, y, None, None, x.stride(0), len(x), normalise, *sizes, **LAUNCH)
        ctx.save_for_backward(x, weight)
        ctx.forest, ctx.normalise = forest, normalise
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weight), taps = ctx.saved_tensors, ctx.forest.taps
        grid, sizes = _geometry(x, weight)
        d_total, dx = x.new_empty(x.shape), x.new_empty(x.shape)
        d_weight = x.new_empty(grid[0], *weight.shape, dtype=torch.float32)
        tensors = x, weight, taps, d_total, dy.contiguous(), d_weight
        _activate[grid](*tensors, x.stride(0), len(x), ctx.normalise, *sizes, **LAUNCH)
        _input_gradient[grid](d_total, weight, taps, dx, len(x), *sizes, **LAUNCH)
        if ctx.forest.far_taps.numel():
            columns, readers, sources = ctx.forest.far_taps
            shares = d_total.flatten(1).index_select(0, readers) * weight.T.index_select(0, columns)
            dx.flatten(1).index_add_(0, sources, shares)
        return dx, d_weight.sum(0), None, None


def convolve(x: Tensor, weight: Tensor, forest: PrefixTreeBatch, normalise: bool) -> Tensor:
    return _Convolve.apply(x, weight.contiguous(), forest, normalise)
