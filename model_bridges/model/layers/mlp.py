"""The dense feed-forward layer, which also serves as the shared expert of a MoE layer."""

from torch import Tensor, nn

from model_bridges.model.layers.base import Batch, Build
from model_bridges.model.layers.linear import ColumnLinear, SwiGLURowLinear


class MLP(nn.Module):
    """`down(silu(gate(x)) * up(x))`. `linear_fc1` is the gate and up projections, and `linear_fc2` is the rest."""

    def __init__(self, build: Build, width: int) -> None:
        super().__init__()
        hidden = build.architecture.hidden
        self.linear_fc1 = ColumnLinear(build, hidden, 2 * width)
        self.linear_fc2 = SwiGLURowLinear(build, width, hidden)

    def forward(self, hidden: Tensor, _batch: Batch) -> Tensor:
        """Map `[tokens, 1, hidden]` to the same shape."""
        return self.linear_fc2(self.linear_fc1(hidden))
