"""An adapter holds LoRA's two matrices beside a linear layer, and returns what to add to that layer's output."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from model_bridges.hf.lora import Lora
from model_bridges.mapping import ExpertParallel, Piece, RowParallel, Rule
from model_bridges.model.layers.base import Build
from model_bridges.model.layers.experts import grouped_linear


class ColumnAdapter(nn.Module):
    """A column-parallel layer's adapter. The layer stacks several matrices, and `a` stacks an A for each."""

    def __init__(self, build: Build, lora: Lora, weight: Tensor, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self.build, matrices = build, list(dict.fromkeys(piece.name for piece in pieces))
        self.a = build.parameter(len(matrices) * lora.rank, weight.shape[1])
        self.b = build.parameter(len(weight), lora.rank, cut=True)
        vars(self.a)["sequence_parallel"] = build.config.sequence_parallel
        self.factors = weight.new_zeros(len(weight), len(matrices), 1, dtype=torch.float32)
        for piece in pieces:
            self.factors[piece.local[0].start : piece.local[0].stop, matrices.index(piece.name)] = lora.scale

    def forward(self, x: Tensor) -> Tensor:
        narrow, group = F.linear(x, self.a), self.build.groups.tp
        if self.build.config.sequence_parallel:
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow, group=group)
        else:
            narrow = tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group=group)
        return F.linear(narrow, (self.b[:, None] * self.factors).flatten(1).to(x.dtype))


class RowAdapter(nn.Module):
    """A row-parallel layer's adapter. Its output is this rank's term of a sum, like the layer's."""

    def __init__(self, build: Build, lora: Lora, weight: Tensor) -> None:
        super().__init__()
        self.scale = lora.scale
        self.a, self.b = build.parameter(lora.rank, weight.shape[1], cut=True), build.parameter(len(weight), lora.rank)
        vars(self.b)["sum_gradients_across_tp_domain"] = True

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.a) * self.scale, self.b)


class ExpertsAdapter(nn.Module):
    def __init__(self, build: Build, lora: Lora, weight: Tensor) -> None:
        super().__init__()
        self.build, self.scale = build, lora.scale
        experts, outputs, inputs = weight.shape
        self.a = build.expert_parameter(experts, lora.rank, inputs)
        self.b = build.expert_parameter(experts, outputs, lora.rank)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(grouped_linear(x, self.a, ends, self.build) * self.scale, self.b, ends, self.build)


def adapter_for(rule: Rule, weight: Tensor, build: Build, lora: Lora) -> nn.Module:
    if isinstance(rule, ExpertParallel):
        return ExpertsAdapter(build, lora, weight)
    if isinstance(rule, RowParallel):
        return RowAdapter(build, lora, weight)
    return ColumnAdapter(build, lora, weight, list(rule.pieces(build.groups.tp.rank(), build.groups.tp.size())))
