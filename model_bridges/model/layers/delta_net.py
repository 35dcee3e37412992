"""Gated DeltaNet, Qwen3.5's linear attention, over a prefix tree batch."""

import torch
from torch import Tensor, nn

from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.context import local_part, split_by_head, split_by_token
from model_bridges.model.layers.linear import ColumnLinear, RowLinear
from model_bridges.model.layers.norm import HeadNorm


class GatedDeltaNet(nn.Module):
    """A recurrent mixer whose state is one matrix per head. `kernels.plain.delta_rule` has the recurrence.

    `in_proj` computes q, k, v, an output gate z, and the inputs of the decay and of beta. q, k and v pass through a
    short causal convolution and then the delta rule. The result is `out_proj(out_norm(output) * silu(z))`, or
    the same with a sigmoid.
    A segment's convolution and state continue from its parent's. Tensor-parallel ranks divide the heads.
    """

    def __init__(self, build: Build) -> None:
        super().__init__()
        shape = build.architecture.delta_net
        assert shape is not None
        hidden = build.architecture.hidden
        tp_size = build.groups.tp.size()
        self.shape = shape
        self.cp = build.groups.cp
        self.kernels = build.kernels

        # These sizes are those on one tensor-parallel rank.
        key_channels = shape.key_rows // tp_size
        value_channels = shape.value_rows // tp_size
        heads = shape.value_heads // tp_size
        self.qkv_sizes = [key_channels, key_channels, value_channels]
        self.projection_sizes = [sum(self.qkv_sizes), value_channels, 2 * heads]
        """The parts of `in_proj`'s output: q, k and v together, the output gate, and the delta rule's two gates."""

        # Context parallelism divides the heads again. Queries and keys are L2-normalised, and values are not.
        key_section = (shape.key_heads // tp_size // self.cp.size(), shape.key_dim, True)
        value_section = (heads // self.cp.size(), shape.value_dim, False)
        self.conv_sections = (key_section, key_section, value_section)

        self.in_proj = ColumnLinear(build, hidden, sum(self.projection_sizes) * tp_size)
        self.conv_weight = build.parameter(sum(self.qkv_sizes), 1, shape.conv_width, sharded=True)
        self.dt_bias = build.parameter(heads, sharded=True)
        # The released checkpoints hold these two in float32.
        self.A_log = build.parameter(heads, dtype=torch.float32, sharded=True)
        self.out_norm = HeadNorm(build, shape.value_dim, centred=False, dtype=torch.float32)
        self.out_proj = RowLinear(build, shape.value_rows, hidden)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Map `[tokens, 1, hidden]` to the same shape."""
        cp = self.cp
        kernels = self.kernels
        cheap = batch.recomputation.cheap

        filters = self.conv_weight.squeeze(1)
        qkv, z, raw_gates = self._project(hidden).split(self.projection_sizes, dim=-1)
        if cp.size() > 1:
            # The convolution and the recurrence need all tokens, so each rank takes part of the heads instead.
            qkv = torch.cat([split_by_head(x, cp) for x in qkv.split(self.qkv_sizes, dim=1)], dim=1)
            filters = torch.cat([local_part(x, cp) for x in filters.split(self.qkv_sizes)])

        # q, k and v are `[tokens, heads, dim]`. The two gates are `[tokens, heads]`.
        q, k, v = cheap(lambda: kernels.convolve_sections(qkv, filters, batch.tree, self.conv_sections))
        log_decay, beta = kernels.delta_gates(raw_gates, self.A_log, self.dt_bias)
        log_decay = split_by_head(log_decay, cp)
        beta = split_by_head(beta, cp)

        keep_states = not batch.recomputation.states
        mixed = kernels.tree_delta_rule(q, k, v, log_decay, beta, batch.tree, keep_states)
        mixed = split_by_token(mixed, cp)
        gate = z.unflatten(1, (-1, self.shape.value_dim))
        output = cheap(lambda: self.out_norm(mixed, gate, sigmoid=self.shape.sigmoid_gate))
        return self.out_proj(output.reshape(len(output), 1, -1))

    def _project(self, hidden: Tensor) -> Tensor:
        """Return `in_proj`'s output `[tokens, channels]` in the kernels' order: all heads of q, k, v, z, b and a."""
        projected = self.in_proj(hidden).squeeze(1)
        shape = self.shape
        if not shape.interleaved:
            return projected
        # Each key head has its q and k, then the v and z of its value heads. After all of those, each has its b and a.
        key_heads = self.qkv_sizes[0] // shape.key_dim
        group = shape.value_heads // shape.key_heads
        qkvz_sizes = [shape.key_dim, shape.key_dim, group * shape.value_dim, group * shape.value_dim] * key_heads
        parts = projected.split(qkvz_sizes + [group, group] * key_heads, dim=1)
        qkvz = parts[: len(qkvz_sizes)]
        ba = parts[len(qkvz_sizes) :]
        return torch.cat([*qkvz[0::4], *qkvz[1::4], *qkvz[2::4], *qkvz[3::4], *ba[0::2], *ba[1::2]], dim=1)
