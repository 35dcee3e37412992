"""The MLP is a SwiGLU feed-forward layer, which also serves as the MoE's shared expert."""

from torch import Tensor, nn

from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.linear import ColumnLinear, GatedRowLinear


class MLP(nn.Module):
    def __init__(self, build: Build) -> None:
        super().__init__()
        model = build.architecture
        self.linear_fc1 = ColumnLinear(build, model.hidden, 2 * model.mlp)
        self.linear_fc2 = GatedRowLinear(build, model.mlp, model.hidden)

    def forward(self, hidden: Tensor, _batch: Batch) -> Tensor:
        return self.linear_fc2(self.linear_fc1(hidden))
