"""The two RMS norms differ in when their gradients must be summed over tensor-parallel ranks."""

import torch
from torch import Tensor, nn

from model_bridges.model.layers.base import Build


class StreamNorm(nn.Module):
    """Adds the last layer's output to the residual stream, and normalises the sum."""

    def __init__(self, build: Build, **_megatron: object) -> None:
        super().__init__()
        self.kernels, self.eps = build.kernels, build.architecture.norm_eps
        self.offset = float(build.architecture.centred_norms)
        self.weight = build.stream_parameter(build.architecture.hidden)

    def forward(self, stream: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
        if update is None:
            return self.kernels.rms_norm(stream, self.weight, self.eps, self.offset), stream
        return self.kernels.add_rms_norm(update, stream, self.weight, self.eps, self.offset)


class HeadNorm(nn.Module):
    """Normalises each head of `[tokens, heads, dim]` with one weight for all."""

    def __init__(self, build: Build, dim: int, centred: bool, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.kernels, self.eps, self.offset = build.kernels, build.architecture.norm_eps, float(centred)
        self.weight = build.parameter(dim, dtype=dtype)
        # Ranks see different heads, with or without sequence parallelism.
        vars(self.weight)["sum_gradients_across_tp_domain"] = True

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps, self.offset, gate)
