"""These kernels compute the MoE's grouped matrix products, on rows that are sorted by expert, and sum those rows."""

import functools

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.runtime import distributed

TILE = 128


@functools.cache
def has_grouped_mm() -> bool:
    """Elsewhere than on Hopper and B200, torch would fetch the groups' ends and multiply one expert at a time."""
    return distributed.gpu_generation() in (9, 10)


@triton.jit
def _product(
    x: tl.tensor, matrices: tl.tensor, y: tl.tensor, ends: tl.tensor, EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, EXPERTS: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, SLOTS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert's rows start a new tile. A program finds whose its tile is, or that it is one of the spare ones."""
    across: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    tile, experts = tl.program_id(0) // across, tl.arange(0, SLOTS)
    stops = tl.load(ends + experts, experts < EXPERTS, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    tiles = (stops - starts + TILE - 1) // TILE
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert < EXPERTS:
        first = tl.load(ends + expert - 1, expert > 0, 0) + (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE
        rows = (first + tl.arange(0, TILE)).to(tl.int64)[:, None]
        outputs = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
        is_own, product = rows < tl.load(ends + expert), tl.zeros([TILE, TILE], tl.float32)
        matrix = matrices + expert.to(tl.int64) * EXPERT_STRIDE + outputs * OUTPUT_STRIDE
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)
            left = tl.load(x + rows * INPUTS + inputs[None, :], is_own & (inputs < INPUTS)[None, :], 0)
            right = tl.load(
                matrix + inputs[:, None] * INPUT_STRIDE, (inputs < INPUTS)[:, None] & (outputs < OUTPUTS), 0
            )
            product = tl.dot(left, right, product)
        tl.store(y + rows * OUTPUTS + outputs, product, is_own & (outputs < OUTPUTS))


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, matrices, offs=ends) if len(x) and has_grouped_mm() else triton_product(x, matrices, ends)


def triton_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    experts, inputs, outputs = matrices.shape
    y, tiles = x.new_empty(len(x), outputs), (len(x) // TILE + experts) * -(-outputs // TILE)
    sizes = *matrices.stride(), experts, inputs, outputs, 1 << (experts - 1).bit_length(), TILE, 32
    if len(x):
        _product[(tiles,)](x.contiguous(), matrices, y, ends, *sizes, num_warps=4, num_stages=4)
    return y


@triton.jit
def _accumulate(
    total: tl.tensor, dy: tl.tensor, x: tl.tensor, ends: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if end > start:
        outputs, inputs = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(0) * TILE + tl.arange(0, TILE)
        place = total + (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :]
        mask = (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
        product = tl.load(place, mask, 0)
        for first in range(start, end, ROWS):
            rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            left = tl.load(dy + rows * OUTPUTS + outputs[None, :], (rows < end) & (outputs < OUTPUTS)[None, :], 0)
            right = tl.load(x + rows * INPUTS + inputs[None, :], (rows < end) & (inputs < INPUTS)[None, :], 0)
            product = tl.dot(tl.trans(left), right, product)
        tl.store(place, product, mask)


def accumulate_grouped(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor) -> None:
    """`total[e] += dy.T @ x` over expert e's rows. They are few, so the cost is in touching `total`, done once."""
    experts, outputs, inputs = total.shape
    grid = (-(-inputs // TILE), -(-outputs // TILE), experts)
    if len(x):
        _accumulate[grid](total, dy, x.contiguous(), ends, outputs, inputs, TILE, 32, num_warps=4, num_stages=4)


@triton.jit
def _sum_rows(
    x: tl.tensor, rows: tl.tensor, y: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(TOP_K):
        total += tl.load(x + tl.load(rows + token * TOP_K + index) * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(y + token * WIDTH + columns, total, columns < WIDTH)


def sum_rows(x: Tensor, rows: Tensor) -> Tensor:
    (tokens, top_k), width, block = rows.shape, x.shape[1], 1024
    y = x.new_empty(tokens, width)
    _sum_rows[tokens, -(-width // block)](x.contiguous(), rows.contiguous(), y, top_k, width, block)
    return y
