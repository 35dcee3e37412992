"""The mixture-of-experts (MoE) layer: Megatron's token dispatcher, with Qwen's router and gated shared expert."""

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
    """Chooses the top k experts of each token.

    There is no load-balancing loss, because the coefficient of 0.001 in the models' configs harms RL.
    """

    routes_column: int
    """This layer's index in the second dimension of `Batch.routes`."""

    def __init__(self, build: Build, **_megatron_kwargs: object) -> None:
        super().__init__()
        model = build.architecture
        assert model.experts is not None
        self.kernels = build.kernels
        self.top_k = model.experts.top_k
        self.normalized = model.experts.normalized
        self.weight = build.stream_parameter(model.experts.count, model.hidden)

    def set_layer_number(self, number: int) -> None:
        """Take the layer's number from Megatron, which counts from 1 and has two layers per block."""
        # This is the block's index in the whole model. `Stage` turns it into the index among this rank's blocks.
        self.routes_column = number // 2 - 1

    def forward(self, hidden: Tensor, routes: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the experts and the routing weights, both `[tokens, top_k]`, for `hidden` `[tokens, hidden]`.

        Router replay fixes only the experts. Their weights still come from the current router.
        """
        fixed = None if routes is None else routes[:, self.routes_column]
        logits = F.linear(hidden, self.weight)
        chosen, shares = self.kernels.route(logits, self.top_k, fixed)
        if not self.normalized:
            shares = logits.softmax(1, dtype=torch.float32).gather(1, chosen)
        return chosen, shares


class MixtureOfExperts(MoELayer):
    """The weighted sum of each token's routed experts, plus `sigmoid(shared_gate(x)) * shared(x)` if there is one."""

    def __init__(self, build: Build, layer_number: int) -> None:
        submodules = MoESubmodules(experts=functools.partial(Experts, build), router=functools.partial(Router, build))
        super().__init__(build.config, submodules, layer_number, build.groups)
        self.build = build
        model = build.architecture
        assert model.experts is not None
        self.shared = None
        if model.experts.shared_width:
            self.shared = MLP(build, model.experts.shared_width)
            self.shared_gate = build.stream_parameter(1, model.hidden)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Map `[tokens, 1, hidden]` to the same shape."""
        chosen, shares = self.router(hidden.squeeze(1), batch.routes)
        if self.ep_group.size() > 1:
            routed = self._run_experts_across_ranks(hidden, chosen, shares)
        else:
            routed = self._run_experts_locally(hidden, chosen, shares)
        if self.shared is None:
            return routed
        shared = self.shared(hidden, batch)
        gate_logits = F.linear(hidden, self.shared_gate)
        return self.build.kernels.add_gated(routed, shared, gate_logits)

    def _run_experts_across_ranks(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Send the tokens to their experts' ranks and back, with Megatron's all-to-all dispatcher."""
        # The dispatcher takes the routing weights and a mask of the choices, both as `[tokens, experts]`.
        zeros = shares.new_zeros(len(hidden), self.config.num_moe_experts)
        routing_map = torch.zeros_like(zeros, dtype=torch.bool).scatter_(1, chosen, True)
        received = self.dispatch(*self.preprocess(hidden, zeros.scatter(1, chosen, shares), routing_map))
        output = self.routed_experts_compute(*received)[0]
        output = self.combine(output)
        return self.postprocess(output, None)

    def _run_experts_locally(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Run the experts without the dispatcher, which on one rank only adds copies and a wait for the host."""
        order, rows, tokens, ends = self.build.kernels.sort_by_expert(chosen, self.num_local_experts)
        inputs = _Permute.apply(hidden.squeeze(1), tokens, rows, self.build)
        outputs = self.experts.on_rows(inputs, ends, shares.flatten().index_select(0, order))
        return _Permute.apply(outputs, rows, tokens, self.build)[:, None]


class _Permute(torch.autograd.Function):
    """Copies tokens to their experts' rows, or sums those rows back into tokens, depending on `sources`.

    Each direction is the other's gradient, so the backward pass is a gather too, and needs no scatter.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, inverse: Tensor, build: Build) -> Tensor:
        ctx.inverse = inverse
        ctx.build = build
        return _gather_rows(x, sources, build)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return _gather_rows(dy, ctx.inverse, ctx.build), None, None, None


def _gather_rows(x: Tensor, sources: Tensor, build: Build) -> Tensor:
    """Return `x[sources]` if `sources` is `[rows]`, or its sum over the choices if it is `[tokens, top_k]`."""
    if sources.ndim == 1:
        return x.index_select(0, sources)
    return build.kernels.sum_rows(x, sources)
