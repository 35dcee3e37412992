# Triton would evaluate the annotations that its growing tuples need.
# mypy: disable-error-code="assignment"
"""These kernels run Gated DeltaNet's short convolution along a prefix tree's paths, with its SiLU and L2 norm."""

import functools
import itertools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.plain import Sections
from model_bridges.prefix_tree import PrefixTreeBatch

ROWS = 2
SPAN = 64
"""A program works on this many tokens of one head, `ROWS` at a time, and adds up the weight's gradient just once."""
LAUNCH = {"num_warps": 1}


@triton.jit
def _head(
    weight: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The channels of the head that starts at `first`, which of them exist, and their factors by lag."""
    channels, real = first + tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS)[None, :] < DIM
    factors = ()
    for lag in tl.static_range(WIDTH):
        factors += (tl.load(weight + channels * WIDTH + WIDTH - 1 - lag, real, 0).to(tl.float32),)
    return channels, real, factors


@triton.jit
def _activate_head(
    x: tl.tensor, weight: tl.tensor, taps: tl.tensor, y_or_dy: tl.tensor, d_total: tl.tensor, d_weight: tl.tensor,
    stride: int, tokens: int, head: tl.tensor, START: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    NORMALISE: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the output of a section that begins at channel `START`; or, given `d_total`, reads its gradient from
    there, and writes those of the convolution's sum and of the weight."""
    channels, real, factors = _head(weight, START + head * DIM, WIDTH, DIM, COLUMNS)
    shares = ()
    for _lag in tl.static_range(WIDTH):
        shares += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    for first in range(0, SPAN, ROWS):
        rows = (tl.program_id(0) * SPAN + first + tl.arange(0, ROWS))[:, None]
        place, mask = y_or_dy + rows.to(tl.int64) * (HEADS * DIM) + (channels - START), (rows < tokens) & real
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
        if d_total is None:
            tl.store(place, y, mask)
        else:
            gradient = tl.load(place, mask, 0).to(tl.float32)
            if NORMALISE:
                gradient = (gradient - y * tl.sum(gradient * y, 1)[:, None]) * inverse
            gradient *= sigmoid * (1 + total * (1 - sigmoid))
            tl.store(d_total + rows.to(tl.int64) * CHANNELS + channels, gradient, mask)
            added = ()
            for lag in tl.static_range(WIDTH):
                added += (shares[lag] + gradient * inputs[lag],)
            shares = added
    if d_total is not None:
        for lag in tl.static_range(WIDTH):
            element = (tl.program_id(0) * CHANNELS + channels) * WIDTH + WIDTH - 1 - lag
            tl.store(d_weight + element, tl.sum(shares[lag], 0)[None, :], real)


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    x: tl.tensor, weight: tl.tensor, taps: tl.tensor, outputs: tl.tuple, d_total: tl.tensor, d_weight: tl.tensor,
    stride: int, tokens: int, SECTIONS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(len(outputs)):
        head = tl.program_id(1) - SECTIONS[i][0]
        if (head >= 0) & (head < SECTIONS[i][2]):
            _activate_head(
                x, weight, taps, outputs[i], d_total, d_weight, stride, tokens, head, SECTIONS[i][1], SECTIONS[i][2],
                SECTIONS[i][3], SECTIONS[i][4], CHANNELS, WIDTH, COLUMNS, ROWS, SPAN,
            )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _input_gradient(
    d_total: tl.tensor, weight: tl.tensor, taps: tl.tensor, dx: tl.tensor, tokens: int, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the input's gradient from the readers just behind a token in the batch. The caller adds `far_taps`."""
    channels, real, factors = _head(weight, tl.program_id(1) * DIM, WIDTH, DIM, COLUMNS)
    for first in range(0, SPAN, 2 * ROWS):
        rows = (tl.program_id(0) * SPAN + first + tl.arange(0, 2 * ROWS)).to(tl.int64)[:, None]
        total = tl.zeros([2 * ROWS, COLUMNS], tl.float32)
        for lag in tl.static_range(WIDTH):
            inside = rows + lag < tokens
            reads = tl.load(taps + lag * tokens + rows + lag, inside, -1) == rows
            gradient = tl.load(d_total + (rows + lag) * CHANNELS + channels, inside & real, 0).to(tl.float32)
            total += tl.where(reads, gradient, 0) * factors[lag]
        tl.store(dx + rows * CHANNELS + channels, total, (rows < tokens) & real)


@functools.cache
def _layout(sections: Sections) -> tuple[tuple[int, int, int, int, bool], ...]:
    """Each section after its first head and its first channel."""
    first_heads = itertools.accumulate((heads for heads, _, _ in sections), initial=0)
    starts = itertools.accumulate((heads * dim for heads, dim, _ in sections), initial=0)
    return tuple((head, start, *own) for head, start, own in zip(first_heads, starts, sections, strict=False))


def _launch(x: Tensor, weight: Tensor, taps: Tensor, sections: Sections, *tensors: Any) -> None:
    (tokens, channels), columns = x.shape, 1 << (max(dim for _, dim, _ in sections) - 1).bit_length()
    assert x.stride(1) == 1
    sizes = x.stride(0), tokens, _layout(sections), channels, weight.shape[1], columns, ROWS, SPAN
    _activate[-(-tokens // SPAN), sum(heads for heads, _, _ in sections)](x, weight, taps, *tensors, *sizes, **LAUNCH)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, forest: PrefixTreeBatch, sections: Sections) -> tuple[Tensor, ...]:
        outputs = tuple(x.new_empty(x.shape[0], heads, dim) for heads, dim, _ in sections)
        _launch(x, weight, forest.taps, sections, outputs, None, None)
        ctx.save_for_backward(x, weight)
        ctx.forest, ctx.sections = forest, sections
        return outputs

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weight), taps = ctx.saved_tensors, ctx.forest.taps
        (tokens, channels), dim = x.shape, math.gcd(*(dim for _, dim, _ in ctx.sections))
        d_total, dx, spans = x.new_empty(x.shape), x.new_empty(x.shape), -(-tokens // SPAN)
        d_weight = x.new_empty(spans, *weight.shape, dtype=torch.float32)
        _launch(x, weight, taps, ctx.sections, tuple(dy.contiguous() for dy in dys), d_total, d_weight)
        sizes = tokens, channels, weight.shape[1], dim, 1 << (dim - 1).bit_length(), ROWS, SPAN
        _input_gradient[spans, channels // dim](d_total, weight, taps, dx, *sizes, **LAUNCH)
        if ctx.forest.far_taps.numel():
            columns, readers, sources = ctx.forest.far_taps
            dx.index_add_(0, sources, d_total.index_select(0, readers) * weight.T.index_select(0, columns))
        return dx, d_weight.sum(0), None, None


def convolve_sections(x: Tensor, weight: Tensor, forest: PrefixTreeBatch, sections: Sections) -> tuple[Tensor, ...]:
    return _Convolve.apply(x, weight.contiguous(), forest, sections)


def convolve(x: Tensor, weight: Tensor, forest: PrefixTreeBatch, normalise: bool) -> Tensor:
    return convolve_sections(x.flatten(1), weight, forest, ((x.shape[1], x.shape[2], normalise),))[0]
