"""These Triton kernels compute RMS norm, with the residual sum before it or a SiLU gate after it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.fused.small_gradients import destination

BACKWARD_PROGRAMS = 1056
"""Each sums the weight's gradient over its rows; this many fill a GPU and leave little to add up."""
FETCHING_PROGRAMS, FETCHING_COLUMNS = 264, (2048, 4096)
"""On rows of these widths, fewer programs that fetch two rows ahead take a third less time."""


@triton.jit
def _load(
    pointer: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, token: int, head: int, HEADS: tl.constexpr
) -> tl.tensor:
    return tl.load(pointer + (rows // HEADS * token + rows % HEADS * head)[:, None] + columns, mask, 0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _forward(
    x: tl.tensor, residual: tl.tensor, gate: tl.tensor, weight: tl.tensor, y: tl.tensor, total: tl.tensor, count: int,
    x_token: int, x_head: int, gate_token: int, gate_head: int, eps: float, offset: float, HEADS: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < count)[:, None] & (columns < DIM)
    dense = rows[:, None] * DIM + columns
    value = _load(x, rows, columns, mask, x_token, x_head, HEADS)
    if residual is not None:
        rounded = (value + tl.load(residual + dense, mask, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + dense, rounded, mask)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1) / DIM + eps)[:, None]
    value *= tl.load(weight + columns, columns < DIM, 0).to(tl.float32) + offset
    if gate is not None:
        z = _load(gate, rows, columns, mask, gate_token, gate_head, HEADS)
        value *= z * tl.sigmoid(z)
    tl.store(y + dense, value, mask)


@triton.jit(do_not_specialize=["count"])
def _backward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, dy: tl.tensor, d_total: tl.tensor, dx: tl.tensor,
    d_gate: tl.tensor, d_weight: tl.tensor, count: int, x_token: int, x_head: int, gate_token: int, gate_head: int,
    eps: float, offset: float, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    scale = tl.load(weight + columns, columns < DIM, 0).to(tl.float32) + offset
    d_scale = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS).to(tl.int64)
        mask = (rows < count)[:, None] & (columns < DIM)
        dense = rows[:, None] * DIM + columns
        value = _load(x, rows, columns, mask, x_token, x_head, HEADS)
        gradient = tl.load(dy + dense, mask, 0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(value * value, 1) / DIM + eps)[:, None]
        value *= inverse
        if gate is not None:
            z = _load(gate, rows, columns, mask, gate_token, gate_head, HEADS)
            sigmoid = tl.sigmoid(z)
            tl.store(d_gate + dense, gradient * value * scale * sigmoid * (1 + z * (1 - sigmoid)), mask)
            gradient *= z * sigmoid
        d_scale += gradient * value
        gradient *= scale
        gradient = (gradient - value * (tl.sum(gradient * value, 1) / DIM)[:, None]) * inverse
        if d_total is not None:
            gradient += tl.load(d_total + dense, mask, 0).to(tl.float32)
        tl.store(dx + dense, gradient, mask)
    if d_weight is not None:
        tl.atomic_add(d_weight + columns, tl.sum(d_scale, 0)[None, :], columns < DIM, sem="relaxed")


def _geometry(x: Tensor, gate: Tensor | None) -> tuple[tuple[int, ...], dict[str, int]]:
    tokens, heads, dim = x.shape
    assert x.stride(2) == 1
    columns = 1 << (dim - 1).bit_length()
    sizes = (tokens * heads, *x.stride()[:2], *((0, 0) if gate is None else gate.stride()[:2]))
    warps = 8 if columns > 2048 else 4
    return sizes, {"HEADS": heads, "DIM": dim, "ROWS": max(1, 2048 // columns), "COLUMNS": columns, "num_warps": warps}


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor | None]:
        sizes, meta = _geometry(x, gate)
        y, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
        _forward[(-(-sizes[0] // meta["ROWS"]),)](x, residual, gate, weight, y, total, *sizes, eps, offset, **meta)
        ctx.save_for_backward(x if total is None else total, gate)
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.constants = weight, (eps, offset)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, gate), weight = ctx.saved_tensors, ctx.weight
        sizes, meta = _geometry(x, gate)
        most, stages = (FETCHING_PROGRAMS, 3) if meta["COLUMNS"] in FETCHING_COLUMNS else (BACKWARD_PROGRAMS, 1)
        programs = min(most, -(-sizes[0] // meta["ROWS"]))
        dx, d_gate = x.new_empty(x.shape), None if gate is None else x.new_empty(x.shape)
        buffer, d_weight = destination(weight)
        d_total = None if d_total is None else d_total.contiguous()
        tensors = (x, gate, weight, dy.contiguous(), d_total, dx, d_gate, buffer)
        _backward[(programs,)](*tensors, *sizes, *ctx.constants, STAGES=stages, **meta)
        return dx, dx if ctx.needs_input_grad[1] else None, d_gate, d_weight, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, gate: Tensor | None = None) -> Tensor:
    return _Norm.apply(x, None, gate, weight, eps, offset)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    return _Norm.apply(x, residual.contiguous(), None, weight, eps, offset)
