"""This is Megatron's MoE layer, with Qwen3.5's router and gated shared expert."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn

from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.experts import Experts
from model_bridges.model.layers.mlp import MLP


class Router(nn.Module):
    """The MoE's top-k router. There is no load-balancing loss: the configs' 0.001 harms RL."""

    def __init__(self, build: Build, **_megatron: object) -> None:
        super().__init__()
        assert build.architecture.experts is not None
        self.kernels, self.top_k = build.kernels, build.architecture.experts.top_k
        self.weight = build.stream_parameter(build.architecture.experts.count, build.architecture.hidden)

    def set_layer_number(self, number: int) -> None:
        self.column = number // 2 - 1
        """Of the routes, which hold only this rank's blocks."""

    def forward(self, hidden: Tensor, routes: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares, `[tokens, top_k]`. Router replay fixes only the experts."""
        fixed = None if routes is None else routes[:, self.column]
        return self.kernels.route(F.linear(hidden, self.weight), self.top_k, fixed)


class MixtureOfExperts(MoELayer):
    def __init__(self, build: Build, layer_number: int) -> None:
        parts = MoESubmodules(experts=functools.partial(Experts, build), router=functools.partial(Router, build))
        super().__init__(build.config, parts, layer_number, build.groups)
        self.build = build
        self.shared, self.shared_gate = MLP(build), build.stream_parameter(1, build.architecture.hidden)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        chosen, shares = self.router(hidden.squeeze(1), batch.routes)
        routed = (self._across_ranks if self.ep_group.size() > 1 else self._on_this_rank)(hidden, chosen, shares)
        return self.build.kernels.add_gated(routed, self.shared(hidden, batch), F.linear(hidden, self.shared_gate))

    def _across_ranks(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        dense = shares.new_zeros(len(hidden), self.config.num_moe_experts)
        taken = torch.zeros_like(dense, dtype=torch.bool).scatter_(1, chosen, True)
        sent = self.dispatch(*self.preprocess(hidden, dense.scatter(1, chosen, shares), taken))
        return self.postprocess(self.combine(self.routed_experts_compute(*sent)[0]), None)

    def _on_this_rank(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Run the experts without the dispatcher, which on one rank only adds copies and a wait for the host."""
        order, rows, tokens, ends = self.build.kernels.sort_by_expert(chosen, self.num_local_experts)
        inputs = _Move.apply(hidden.squeeze(1), tokens, rows, self.build)
        outputs = self.experts.on_rows(inputs, ends, shares.flatten().index_select(0, order))
        return _Move.apply(outputs, rows, tokens, self.build)[:, None]


class _Move(torch.autograd.Function):
    """Moves tokens to their experts' rows, or back. Each way's gradient is the other way, so nothing is scattered."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, inverse: Tensor, build: Build) -> Tensor:
        ctx.inverse, ctx.build = inverse, build
        return _gather_and_sum(x, sources, build)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _gather_and_sum(dy, ctx.inverse, ctx.build), None, None, None


def _gather_and_sum(x: Tensor, sources: Tensor, build: Build) -> Tensor:
    return x.index_select(0, sources) if sources.ndim == 1 else build.kernels.sum_rows(x, sources)
