"""These kernels round each row of a matrix to FP8 by its own scale, and multiply two such matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.plain import LARGEST_FP8, LEAST_FP8_ROW

TILE = 128


@triton.jit
def _quantise(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    LEAST: tl.constexpr, LARGEST: tl.constexpr,
) -> None:  # fmt: skip
    """A row is read twice, the second time from the cache."""
    first, peaks = tl.program_id(0).to(tl.int64) * WIDTH, tl.full([BLOCK], LEAST, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + first + columns, columns < WIDTH, 0).to(tl.float32)))
    scale = tl.max(peaks) / LARGEST
    tl.store(scales + tl.program_id(0), scale)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scaled = tl.load(x + first + columns, columns < WIDTH, 0).to(tl.float32) / scale
        tl.store(values + first + columns, scaled.to(values.dtype.element_ty), columns < WIDTH)


@triton.jit
def _quantise_transposed(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    mask = (rows < ROWS) & (columns < WIDTH)
    scaled = tl.load(x + columns * ROWS + rows, mask, 0).to(tl.float32) / tl.load(scales + rows, rows < ROWS, 1)
    tl.store(values + rows * WIDTH + columns, scaled.to(values.dtype.element_ty), mask)


def quantise_rows(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    (rows, width), values = x.shape, x.new_empty(x.shape, dtype=dtype)
    if not x.is_contiguous() and x.T.is_contiguous():  # A weight, for the backward pass.
        scales = torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True).float().clamp(min=LEAST_FP8_ROW) / LARGEST_FP8
        _quantise_transposed[-(-rows // TILE), -(-width // TILE)](x, values, scales, rows, width, TILE, num_warps=8)
    else:
        scales, block = x.new_empty(rows, 1, dtype=torch.float32), min(4096, 1 << (width - 1).bit_length())
        _quantise[(rows,)](x.contiguous(), values, scales, width, block, LEAST_FP8_ROW, LARGEST_FP8)
    return values, scales


def fp8_product(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    """Fast accumulation gains a seventh, and its error is a tenth of what rounding to FP8 brings."""
    return torch._scaled_mm(a[0], b[0].T, a[1], b[1].view(1, -1), out_dtype=torch.bfloat16, use_fast_accum=True)
