"""These Triton kernels choose each token's experts, sort the choices by expert, and add the gated shared expert."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_bridges.kernels.plain import Sorted

TOKENS = 8
CHOICES = 128
"""What a program of the router, and one of the sort, takes."""


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, fixed: tl.tensor, chosen: tl.tensor, shares: tl.tensor, d_shares: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `chosen` and `shares`; or, given `d_shares`, reads them and writes the gradient to `logits`."""
    rows = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    experts, ranks = tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANKS)[None, :]
    wide, is_expert = logits + rows * EXPERTS + experts, (rows < tokens) & (experts < EXPERTS)
    narrow, is_rank = rows * TOP_K + ranks, (rows < tokens) & (ranks < TOP_K)
    if d_shares is None:
        left, best = tl.load(wide, is_expert, -float("inf")).to(tl.float32), tl.zeros([TOKENS, RANKS], tl.int32)
        for rank in tl.static_range(TOP_K):
            # Among NaNs any column may win, even one that is no expert's.
            expert = tl.minimum(tl.argmax(left, 1), EXPERTS - 1)[:, None]
            left, best = tl.where(experts == expert, -float("inf"), left), tl.where(ranks == rank, expert, best)
        if fixed is not None:
            given = tl.load(fixed + narrow, is_rank, -1).to(tl.int32)
            best = tl.where(given < 0, best, given)
        picked = tl.where(ranks < TOP_K, tl.load(logits + rows * EXPERTS + best, is_rank, 0), -float("inf"))
        weights = tl.exp(picked.to(tl.float32) - tl.max(picked.to(tl.float32), 1)[:, None])
        tl.store(chosen + narrow, best, is_rank)
        tl.store(shares + narrow, weights / tl.sum(weights, 1)[:, None], is_rank)
    else:
        share, pull = tl.load(shares + narrow, is_rank, 0), tl.load(d_shares + narrow, is_rank, 0)
        d_picked, total = share * (pull - tl.sum(share * pull, 1)[:, None]), tl.zeros([TOKENS, COLUMNS], tl.float32)
        for rank in tl.static_range(TOP_K):
            own = tl.sum(tl.where(ranks == rank, d_picked, 0), 1)[:, None]
            total += tl.where(experts == tl.load(chosen + rows * TOP_K + rank, rows < tokens, 0), own, 0)
        tl.store(wide, total, is_expert)


def _launch_route(logits: Tensor, fixed: Tensor | None, chosen: Tensor, *others: Tensor | None) -> None:
    tokens, sizes = logits.shape[0], (logits.shape[1], chosen.shape[1])
    padded = (1 << (size - 1).bit_length() for size in sizes)
    _route[(-(-tokens // TOKENS),)](logits, fixed, chosen, *others, tokens, *sizes, *padded, TOKENS)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen, shares = (logits.new_empty(len(logits), top_k, dtype=own) for own in (torch.int64, torch.float32))
        _launch_route(logits, fixed, chosen, shares, None)
        ctx.save_for_backward(chosen, shares)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.dtype = logits.shape, logits.dtype
        return chosen, shares

    @staticmethod
    def backward(ctx: Any, _: None, d_shares: Tensor) -> tuple[Tensor, None, None]:
        (chosen, shares), d_logits = ctx.saved_tensors, d_shares.new_empty(ctx.shape, dtype=ctx.dtype)
        _launch_route(d_logits, None, chosen, shares, d_shares.contiguous())
        return d_logits, None, None


def route(logits: Tensor, top_k: int, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
    return _Route.apply(logits.contiguous(), top_k, None if fixed is None else fixed.contiguous())


@triton.jit(do_not_specialize=["count"])
def _sort(
    chosen: tl.tensor, counts: tl.tensor, order: tl.tensor, rows: tl.tensor, tokens: tl.tensor, ends: tl.tensor,
    count: int, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, CHOICES: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort. Writes `counts`, `[experts, programs]`; or, given `order`, reads their running sum there."""
    program, programs, experts = tl.program_id(0), tl.num_programs(0), tl.arange(0, COLUMNS)
    choices = program * CHOICES + tl.arange(0, CHOICES)
    expert = tl.load(chosen + choices, choices < count, -1).to(tl.int32)
    if order is None:
        own = tl.sum((experts[:, None] == expert[None, :]).to(tl.int32), 1)
        tl.store(counts + experts * programs + program, own, experts < EXPERTS)
    else:
        from_here = (expert[:, None] == expert[None, :]) & (choices[:, None] <= choices[None, :])
        row = tl.load(counts + expert * programs + program, choices < count, 0) - tl.sum(from_here.to(tl.int32), 1)
        tl.store(rows + choices, row, choices < count)
        tl.store(order + row, choices, choices < count)
        tl.store(tokens + row, choices // TOP_K, choices < count)
        if program == programs - 1:
            last = tl.load(counts + experts * programs + program, experts < EXPERTS)
            tl.store(ends + experts, last, experts < EXPERTS)


def sort_by_expert(chosen: Tensor, experts: int) -> Sorted:
    chosen, count = chosen.contiguous(), chosen.numel()
    programs, sizes = -(-count // CHOICES), (count, experts, chosen.shape[1], 1 << (experts - 1).bit_length(), CHOICES)
    counts, ends = (chosen.new_empty(size, dtype=torch.int32) for size in (experts * programs, experts))
    result = Sorted(chosen.new_empty(count), torch.empty_like(chosen), chosen.new_empty(count), ends)
    _sort[(programs,)](chosen, counts, None, None, None, None, *sizes, num_warps=8)
    _sort[(programs,)](chosen, counts.cumsum_(0), *result, *sizes, num_warps=8)
    return result


@triton.jit
def _add_gated(
    base: tl.tensor, x: tl.tensor, logit: tl.tensor, y: tl.tensor, dx: tl.tensor, d_logit: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `y`; or, given `dx`, reads the gradient from there."""
    token, mask = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS) < WIDTH
    dense, gate = token * WIDTH + tl.arange(0, COLUMNS), tl.sigmoid(tl.load(logit + token).to(tl.float32))
    value = tl.load(x + dense, mask, 0).to(tl.float32)
    if dx is None:
        tl.store(y + dense, tl.load(base + dense, mask) + gate * value, mask)
    else:
        gradient = gate * tl.load(y + dense, mask, 0)
        tl.store(dx + dense, gradient, mask)
        tl.store(d_logit + token, tl.sum(gradient * value) * (1 - gate))


def _launch_add(base: Tensor | None, x: Tensor, logit: Tensor, *others: Tensor | None) -> None:
    _add_gated[(logit.numel(),)](base, x, logit, *others, x.shape[-1], 1 << (x.shape[-1] - 1).bit_length())


class _AddGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, x: Tensor, logit: Tensor) -> Tensor:
        ctx.save_for_backward(x, logit)
        _launch_add(base, x, logit, y := torch.empty_like(x), None, None)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, logit = ctx.saved_tensors
        _launch_add(None, x, logit, dy.contiguous(), dx := torch.empty_like(x), d_logit := torch.empty_like(logit))
        return dy, dx, d_logit


def add_gated(base: Tensor, x: Tensor, logit: Tensor) -> Tensor:
    return _AddGated.apply(base.contiguous(), x.contiguous(), logit.contiguous())
