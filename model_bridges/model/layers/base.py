"""What all layers share: the `Build` that they are constructed from, and the `Batch` that their forward pass gets."""

from dataclasses import dataclass
from types import ModuleType

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from model_bridges.architecture import Architecture
from model_bridges.model.layers.recomputation import KEEP_ALL, Recomputation
from model_bridges.prefix_tree import PrefixTreeBatch
from model_bridges.runtime import distributed


@dataclass(frozen=True)
class Build:
    """Everything that a layer's constructor needs, and a factory for its parameters.

    Megatron decides how to reduce a gradient by attributes on the parameter. The factory methods set those.
    """

    architecture: Architecture
    config: TransformerConfig
    groups: ProcessGroupCollection
    kernels: ModuleType
    """`kernels.plain` or `kernels.fused`."""
    allocates: bool = True
    """If false, a new parameter has its shape but no memory, and must be replaced or given `data` before it is used."""

    def parameter(self, *shape: int, dtype: torch.dtype | None = None, sharded: bool = False) -> nn.Parameter:
        """Return an uninitialised parameter.

        `sharded` says that tensor-parallel ranks hold different values, so that each counts in the gradient's norm.
        """
        stored_shape = shape if self.allocates else ()
        values = torch.empty(stored_shape, dtype=dtype or self.config.params_dtype, device=distributed.device())
        parameter = nn.Parameter(values if self.allocates else values.expand(shape))
        if sharded:
            set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
        return parameter

    def stream_parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        """Return an uninitialised, replicated parameter that is applied to the residual stream.

        Under sequence parallelism each rank applies it to different tokens, so its gradient is summed over the ranks.
        """
        parameter = self.parameter(*shape, dtype=dtype)
        vars(parameter)["sequence_parallel"] = self.config.sequence_parallel
        return parameter

    def expert_parameter(self, *shape: int) -> nn.Parameter:
        """Return an uninitialised MoE parameter, whose gradient is reduced only over ranks with the same experts."""
        parameter = self.parameter(*shape, sharded=True)
        vars(parameter)["allreduce"] = False
        return parameter


def sum_gradient_over_tp(parameter: nn.Parameter) -> None:
    """Have Megatron sum a replicated parameter's gradient over the tensor-parallel ranks, which each have a part."""
    vars(parameter)["sum_gradients_across_tp_domain"] = True


class Adaptable:
    """A mixin for a linear layer that may be given a LoRA adapter."""

    weight: nn.Parameter
    adapter: nn.Module
    adapter_enabled = False

    def adapter_output(self, *inputs: Tensor) -> Tensor | None:
        """Return what the adapter adds to the layer's output, or None if there is no enabled adapter."""
        return self.adapter(*inputs) if self.adapter_enabled else None


@dataclass(frozen=True)
class Batch:
    """What a layer needs to know about the micro-batch, besides the hidden states."""

    tree: PrefixTreeBatch
    cos: Tensor
    sin: Tensor
    """The rotary angles' cosines and sines for this context-parallel rank's tokens, `[tokens, pairs]` each."""
    routes: Tensor | None = None
    """For router replay, the experts of this rank's tokens, or -1: `[tokens, this rank's blocks, top_k]`."""
    recomputation: Recomputation = KEEP_ALL
