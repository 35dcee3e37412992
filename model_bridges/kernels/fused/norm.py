"""Triton kernels for RMS norm, optionally with a residual sum before it or a SiLU or sigmoid gate after it.

The input is `[tokens, heads, dim]`. A *row* is one head of one token, and is normalised by itself.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.fused.integer_math import cdiv, next_power_of_2
from model_bridges.kernels.fused.small_gradients import gradient_destination

BLOCK_ELEMENTS = 2048
"""A program takes as many rows at a time as fit in this many elements, and at least one."""
BACKWARD_PROGRAMS = 1056
"""The most programs in the backward pass. This many fill a GPU, and leave few sums of `d_weight` to add up."""
PREFETCH_BLOCK_DIMS = (2048, 4096)
"""On rows of these padded widths, the backward pass takes a third less time with fewer programs that prefetch."""
PREFETCH_PROGRAMS = 264
PREFETCH_STAGES = 3
"""Three pipeline stages load two rows ahead."""


@triton.jit
def _load_rows(
    pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Load some rows of a strided `[tokens, HEADS, dim]` tensor, as float32."""
    row_offsets = rows // HEADS * token_stride + rows % HEADS * head_stride
    return tl.load(pointer + row_offsets[:, None] + columns, mask, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def _forward(
    x_ptr: tl.tensor,  # [tokens, HEADS, DIM], strided
    residual_ptr: tl.tensor,  # [tokens, HEADS, DIM], or None
    gate_ptr: tl.tensor,  # [tokens, HEADS, DIM], strided, or None
    weight_ptr: tl.tensor,  # [DIM]
    y_ptr: tl.tensor,  # [tokens, HEADS, DIM]
    total_ptr: tl.tensor,  # [tokens, HEADS, DIM]; None without a residual
    row_count: int,
    x_token_stride: int,
    x_head_stride: int,
    gate_token_stride: int,
    gate_head_stride: int,
    eps: float,
    offset: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SIGMOID: tl.constexpr,  # Whether the gate's activation is a sigmoid, in place of SiLU
) -> None:
    """Store `y = x / sqrt(mean(x^2) + eps) * (weight + offset)`, times `silu(gate)` if there is a gate.

    With a residual, `total = x + residual` is stored too, and is normalised in place of `x`.
    One program handles `BLOCK_ROWS` rows.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    mask = (rows < row_count)[:, None] & (columns < DIM)
    offsets = rows[:, None] * DIM + columns
    x = _load_rows(x_ptr, rows, columns, mask, x_token_stride, x_head_stride, HEADS)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask, other=0).to(tl.float32)
        total = (x + residual).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + offsets, total, mask)
        # Normalise the rounded sum, which is what the backward pass will read.
        x = total.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    y = x * inverse_rms
    y *= tl.load(weight_ptr + columns, columns < DIM, other=0).to(tl.float32) + offset
    if gate_ptr is not None:
        gate = _load_rows(gate_ptr, rows, columns, mask, gate_token_stride, gate_head_stride, HEADS)
        y *= tl.sigmoid(gate) if SIGMOID else gate * tl.sigmoid(gate)
    tl.store(y_ptr + offsets, y, mask)


@triton.jit(do_not_specialize=["row_count"])
def _backward(
    x_ptr: tl.tensor,  # [tokens, HEADS, DIM], strided: what was normalised, so `total` if there was a residual
    gate_ptr: tl.tensor,  # [tokens, HEADS, DIM], strided, or None
    weight_ptr: tl.tensor,  # [DIM]
    dy_ptr: tl.tensor,  # [tokens, HEADS, DIM]
    d_total_ptr: tl.tensor,  # [tokens, HEADS, DIM], or None
    dx_ptr: tl.tensor,  # [tokens, HEADS, DIM]
    d_gate_ptr: tl.tensor,  # [tokens, HEADS, DIM]; None without a gate
    d_weight_ptr: tl.tensor,  # [DIM]; None if the weight is frozen
    row_count: int,
    x_token_stride: int,
    x_head_stride: int,
    gate_token_stride: int,
    gate_head_stride: int,
    eps: float,
    offset: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SIGMOID: tl.constexpr,  # Whether the gate's activation is a sigmoid, in place of SiLU
    STAGES: tl.constexpr,
) -> None:
    """Store `dx` and `d_gate`, and add to `d_weight`. With `normed = x / rms`:

        d_normed = dy * silu(gate) * (weight + offset)
        dx       = (d_normed - normed * mean(d_normed * normed)) / rms + d_total
        d_weight = the sum over rows of dy * silu(gate) * normed

    With N programs, each handles every N-th block of `BLOCK_ROWS` rows, and adds to `d_weight` once.
    """
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    scale = tl.load(weight_ptr + columns, columns < DIM, other=0).to(tl.float32) + offset
    d_scale = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for start in tl.range(tl.program_id(0) * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        mask = (rows < row_count)[:, None] & (columns < DIM)
        offsets = rows[:, None] * DIM + columns
        x = _load_rows(x_ptr, rows, columns, mask, x_token_stride, x_head_stride, HEADS)
        dy = tl.load(dy_ptr + offsets, mask, other=0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        normed = x * inverse_rms
        if gate_ptr is not None:
            gate = _load_rows(gate_ptr, rows, columns, mask, gate_token_stride, gate_head_stride, HEADS)
            sigmoid = tl.sigmoid(gate)
            if SIGMOID:
                tl.store(d_gate_ptr + offsets, dy * normed * scale * sigmoid * (1 - sigmoid), mask)
                dy *= sigmoid
            else:
                tl.store(d_gate_ptr + offsets, dy * normed * scale * sigmoid * (1 + gate * (1 - sigmoid)), mask)
                dy *= gate * sigmoid
        d_scale += dy * normed
        d_normed = dy * scale
        projection = (tl.sum(d_normed * normed, 1) / DIM)[:, None]
        dx = (d_normed - normed * projection) * inverse_rms
        if d_total_ptr is not None:
            dx += tl.load(d_total_ptr + offsets, mask, other=0).to(tl.float32)
        tl.store(dx_ptr + offsets, dx, mask)
    if d_weight_ptr is not None:
        tl.atomic_add(d_weight_ptr + columns, tl.sum(d_scale, 0)[None, :], columns < DIM, sem="relaxed")


def _strides(x: Tensor, gate: Tensor | None) -> tuple[int, ...]:
    """Return the token stride and the head stride of `x`, and then those of `gate`."""
    assert x.stride(2) == 1
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    return x.stride()[:2] + gate_strides


def _launch_options(heads: int, dim: int, *, sigmoid: bool) -> dict[str, int]:
    """Return the constants and the number of warps that both kernels take."""
    block_dim = next_power_of_2(dim)
    return {
        "HEADS": heads,
        "DIM": dim,
        "BLOCK_ROWS": max(1, BLOCK_ELEMENTS // block_dim),
        "BLOCK_DIM": block_dim,
        "SIGMOID": sigmoid,
        "num_warps": 8 if block_dim > BLOCK_ELEMENTS else 4,
    }


class _Norm(torch.autograd.Function):
    """RMS norm with an optional residual and gate. Its outputs are `y`, and `x + residual` or None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        gate: Tensor | None,
        weight: Tensor,
        eps: float,
        offset: float,
        sigmoid: bool,
    ) -> tuple[Tensor, Tensor | None]:
        tokens, heads, dim = x.shape
        rows = tokens * heads
        options = _launch_options(heads, dim, sigmoid=sigmoid)
        y = x.new_empty(x.shape)
        total = None if residual is None else x.new_empty(x.shape)
        grid = (cdiv(rows, options["BLOCK_ROWS"]),)
        _forward[grid](x, residual, gate, weight, y, total, rows, *_strides(x, gate), eps, offset, **options)

        norm_input = x if total is None else total
        ctx.save_for_backward(norm_input, gate)
        ctx.set_materialize_grads(False)
        ctx.weight = weight
        ctx.eps = eps
        ctx.offset = offset
        ctx.sigmoid = sigmoid
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        tokens, heads, dim = x.shape
        rows = tokens * heads
        options = _launch_options(heads, dim, sigmoid=ctx.sigmoid)
        if options["BLOCK_DIM"] in PREFETCH_BLOCK_DIMS:
            max_programs = PREFETCH_PROGRAMS
            stages = PREFETCH_STAGES
        else:
            max_programs = BACKWARD_PROGRAMS
            stages = 1
        programs = min(max_programs, cdiv(rows, options["BLOCK_ROWS"]))

        dx = x.new_empty(x.shape)
        d_gate = None if gate is None else x.new_empty(x.shape)
        weight_buffer, d_weight = gradient_destination(ctx.weight)
        if d_total is not None:
            d_total = d_total.contiguous()
        _backward[(programs,)](
            x,
            gate,
            ctx.weight,
            dy.contiguous(),
            d_total,
            dx,
            d_gate,
            weight_buffer,
            rows,
            *_strides(x, gate),
            ctx.eps,
            ctx.offset,
            STAGES=stages,
            **options,
        )
        d_residual = dx if ctx.needs_input_grad[1] else None
        return dx, d_residual, d_gate, d_weight, None, None, None


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float, gate: Tensor | None = None, *, sigmoid: bool = False
) -> Tensor:
    """Compute `plain.rms_norm`. `x` and `gate` are read in place, and their last dimension must be contiguous."""
    y, _ = _Norm.apply(x, None, gate, weight, eps, offset, sigmoid)
    return y


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """Compute `plain.add_rms_norm`: the norm of `x + residual`, and that sum."""
    return _Norm.apply(x, residual.contiguous(), None, weight, eps, offset, False)
