"""This rank's routed MoE experts run as grouped matrix products, on rows that are sorted by expert."""

from typing import Any

import torch
from torch import Tensor, nn

from model_bridges.model.layers.base import Adaptable, Build
from model_bridges.model.layers.linear import swiglu


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, build: Build) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, ends)
        ctx.weight, ctx.kernels = weight, build.kernels
        return build.kernels.grouped_product(x, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        (x, ends), dy = ctx.saved_tensors, dy.contiguous()
        if x is not None:
            ctx.kernels.accumulate_grouped(ctx.weight.main_grad, dy, x, ends)
        return ctx.kernels.grouped_product(dy, ctx.weight, ends), None, None, None


class _GatedGroupedLinear(torch.autograd.Function):
    """A grouped linear layer on `weighted_swiglu(gate_up, shares)`, which is made again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, shares: Tensor, weight: Tensor, ends: Tensor, build: Build) -> Tensor:
        ctx.save_for_backward(gate_up, shares, ends)
        ctx.weight, ctx.kernels = weight, build.kernels
        return build.kernels.grouped_product(build.kernels.weighted_swiglu(gate_up, shares), weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up, shares, ends), dy, kernels = ctx.saved_tensors, dy.contiguous(), ctx.kernels
        dx = kernels.grouped_product(dy, ctx.weight, ends)
        d_gate_up, d_shares, x = kernels.weighted_swiglu_gradient(gate_up, shares, dx)
        if ctx.weight.requires_grad:
            kernels.accumulate_grouped(ctx.weight.main_grad, dy, x, ends)
        return d_gate_up, d_shares, None, None, None


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor, build: Build) -> Tensor:
    """`x` is `[rows, inputs]` and `weight` is `[experts, outputs, inputs]`. Expert e's rows end at `ends[e]`."""
    return _GroupedLinear.apply(x, weight, ends, build)


class GroupedLinear(nn.Module, Adaptable):
    def __init__(self, build: Build, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.build, self.weight = build, build.expert_parameter(experts, outputs, inputs)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        y, change = grouped_linear(x, self.weight, ends, self.build), self.adaptation(x, ends)
        return y if change is None else y + change


class Experts(nn.Module):
    def __init__(self, build: Build, count: int, *_megatron: object, **__megatron: object) -> None:
        super().__init__()
        hidden, shape = build.architecture.hidden, build.architecture.experts
        assert shape is not None
        self.build = build
        self.gate_up = GroupedLinear(build, count, hidden, 2 * shape.width)
        self.down = GroupedLinear(build, count, shape.width, hidden)

    def forward(self, rows: Tensor, counts: Tensor, shares: Tensor) -> tuple[Tensor, None]:
        """As Megatron's dispatcher calls it."""
        return self.on_rows(rows, counts.cumsum(0).to(rows.device, torch.int32, non_blocking=True), shares), None

    def on_rows(self, rows: Tensor, ends: Tensor, shares: Tensor) -> Tensor:
        """`[rows, hidden]` in and out. `shares`, `[rows]`, apply before the last product, where rows are narrowest."""
        gate_up = self.gate_up(rows, ends)
        if self.down.adapting:
            return self.down(swiglu(gate_up, self.build) * shares[:, None].to(rows.dtype), ends)
        return _GatedGroupedLinear.apply(gate_up, shares, self.down.weight, ends, self.build)
