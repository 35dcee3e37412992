"""These kernels compute the MoE's grouped matrix products, on rows that are sorted by expert."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

TILE = 128


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, matrices, offs=ends) if len(x) else x.new_empty(0, matrices.shape[-1])


@triton.jit
def _accumulate(
    total: tl.tensor, dy: tl.tensor, x: tl.tensor, ends: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if end > start:
        outputs, inputs = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.program_id(0) * TILE + tl.arange(0, TILE)
        product = tl.zeros([TILE, TILE], tl.float32)
        for first in range(start, end, ROWS):
            rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            left = tl.load(dy + rows * OUTPUTS + outputs[None, :], (rows < end) & (outputs < OUTPUTS)[None, :], 0)
            right = tl.load(x + rows * INPUTS + inputs[None, :], (rows < end) & (inputs < INPUTS)[None, :], 0)
            product = tl.dot(tl.trans(left), right, product)
        place = total + (expert.to(tl.int64) * OUTPUTS + outputs[:, None]) * INPUTS + inputs[None, :]
        mask = (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
        tl.store(place, tl.load(place, mask) + product, mask)


def accumulate_grouped(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor) -> None:
    """`total[e] += dy.T @ x` over expert e's rows. They are few, so the cost is in touching `total`, done once."""
    experts, outputs, inputs = total.shape
    grid = (-(-inputs // TILE), -(-outputs // TILE), experts)
    if len(x):
        _accumulate[grid](total, dy, x.contiguous(), ends, outputs, inputs, TILE, 32, num_warps=8, num_stages=3)
