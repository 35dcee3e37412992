"""RMS norms for the residual stream and for heads. They differ in when tensor-parallel ranks sum their gradients."""

import torch
from torch import Tensor, nn

from model_bridges.model.layers.base import Build, sum_gradient_over_tp


class StreamNorm(nn.Module):
    """Adds the previous layer's output to the residual stream, and normalises the sum."""

    def __init__(self, build: Build, **_megatron_kwargs: object) -> None:
        super().__init__()
        model = build.architecture
        self.kernels = build.kernels
        self.eps = model.norm_eps
        self.offset = 1.0 if model.centred_norms else 0.0
        self.weight = build.stream_parameter(model.hidden)

    def forward(self, stream: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the norm of `stream + update`, and that sum. All are `[tokens, 1, hidden]`."""
        if update is None:
            return self.kernels.rms_norm(stream, self.weight, self.eps, self.offset), stream
        return self.kernels.add_rms_norm(update, stream, self.weight, self.eps, self.offset)


class HeadNorm(nn.Module):
    """Normalises each head separately, with one weight `[dim]` for all heads."""

    def __init__(self, build: Build, dim: int, *, centred: bool, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.kernels = build.kernels
        self.eps = build.architecture.norm_eps
        self.offset = 1.0 if centred else 0.0
        self.weight = build.parameter(dim, dtype=dtype)
        # Ranks see different heads, with or without sequence parallelism.
        sum_gradient_over_tp(self.weight)

    def forward(self, x: Tensor, gate: Tensor | None = None, *, sigmoid: bool = False) -> Tensor:
        """Return the norm of `x`, times any gate's SiLU or sigmoid. All are `[tokens, heads, dim]`."""
        return self.kernels.rms_norm(x, self.weight, self.eps, self.offset, gate, sigmoid=sigmoid)
