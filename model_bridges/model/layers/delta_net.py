"""This layer is Gated DeltaNet over a prefix tree: a segment's convolution and state go on from its parent's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.context import local_part, split_by_head, split_by_token
from model_bridges.model.layers.linear import ColumnLinear, RowLinear
from model_bridges.model.layers.norm import HeadNorm
from model_bridges.prefix_tree import PrefixTreeBatch


class GatedDeltaNet(nn.Module):
    def __init__(self, build: Build) -> None:
        super().__init__()
        shape, hidden, tp = build.architecture.delta_net, build.architecture.hidden, build.groups.tp.size()
        assert shape is not None
        self.shape, self.cp, self.kernels = shape, build.groups.cp, build.kernels
        keys, values, heads = shape.key_rows // tp, shape.value_rows // tp, shape.value_heads // tp
        self.sections = [keys, keys, values, values, heads, heads]
        self.in_proj = ColumnLinear(build, hidden, sum(self.sections) * tp)
        self.conv_weight = build.parameter(2 * keys + values, 1, shape.conv_width, cut=True)
        self.dt_bias = build.parameter(heads, cut=True)
        # The released checkpoints hold these two in float32.
        self.A_log = build.parameter(heads, dtype=torch.float32, cut=True)
        self.out_norm = HeadNorm(build, shape.value_dim, centred=False, dtype=torch.float32)
        self.out_proj = RowLinear(build, shape.value_rows, hidden)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        shape, cp = self.shape, self.cp
        q, k, v, z, b, a = self.in_proj(hidden).squeeze(1).split(self.sections, dim=-1)
        q_filter, k_filter, v_filter = self.conv_weight.squeeze(1).split(self.sections[:3])

        def convolve(x: Tensor, weight: Tensor, dim: int, normalise: bool) -> Tensor:
            x = split_by_head(x.unflatten(1, (-1, dim)), cp)
            return self.kernels.convolve(x, local_part(weight, cp), batch.forest, normalise)

        q, k = convolve(q, q_filter, shape.key_dim, True), convolve(k, k_filter, shape.key_dim, True)
        v = convolve(v, v_filter, shape.value_dim, False)
        log_decay = split_by_head(-self.A_log.exp() * F.softplus(a.float() + self.dt_bias), cp)
        output = self._recur((q, k, v, log_decay, split_by_head(b.sigmoid(), cp)), batch.forest)
        output = self.out_norm(split_by_token(output, cp), z.unflatten(1, (-1, shape.value_dim)))
        return self.out_proj(output.reshape(len(output), 1, -1))

    def _recur(self, inputs: tuple[Tensor, ...], forest: PrefixTreeBatch) -> Tensor:
        levels = forest.levels
        if len(levels) == 1:
            return self.kernels.delta_rule(*inputs, levels[0].spans, None, False)[0]
        sizes = [sum(level.spans.lengths) for level in levels]
        outputs: list[Tensor] = []
        states = None
        for level, *parts in zip(levels, *(x.split(sizes) for x in inputs), strict=True):
            start = None if states is None else states.index_select(0, level.parents)
            output, states = self.kernels.delta_rule(*parts, level.spans, start, level is not levels[-1])
            outputs.append(output)
        return torch.cat(outputs)
