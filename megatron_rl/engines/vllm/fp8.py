"""An FP8 engine. It multiplies in e4m3, with a scale for each output channel of a weight and for each token.

vLLM builds the model in bf16, and we convert it. So vLLM's weight loaders and the sync's check work as they do without
FP8: a sync loads bf16. Once a parameter is complete it is checksummed, quantized and freed, so few exist at a time.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, override

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fusion.quant_activation import (
    QuantizedActivation,
    as_quantized_activation,
    expose_input_quant_key,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8DynamicTokenSym
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from megatron_rl.weight_sync import check
from model_bridges import slices
from model_bridges.slices import TensorSlice
from model_bridges.weights import Entry

LOAD_FORMAT = "megatron_rl_fp8"
QUANTIZED = r"(attn\.(qkv_proj|o_proj|in_proj_qkvz|out_proj)|mlp\.(gate_up|down)_proj)\.weight$|\.w(13|2)_weight$"
"""The embedding, the head, the gates, the routers, the shared experts and the vision encoder stay in bf16."""
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the FP8 values of `weight [..., n]`, and their scales `[..., 1]`."""
    scales = weight.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / FP8_MAX
    values = (weight / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return values, scales


def storage_addresses(parameters: Iterable[Any]) -> set[int]:
    """Return the addresses of the FP8 values and scales that belong to these parameters."""
    tensors = [tensor for parameter in parameters for tensor in getattr(parameter, "fp8", ())]
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@register_model_loader(LOAD_FORMAT)
class Fp8ModelLoader(DummyModelLoader):
    """Builds a model with placeholder weights, and converts it before vLLM compiles it or captures its graphs."""

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model = super().load_model(*args, **kwargs)
        for name, parameter in model.named_parameters():
            if re.search(QUANTIZED, name):
                layer_name, _, weight_name = name.rpartition(".")
                _convert(model.get_submodule(layer_name), weight_name, parameter)
        return model


def _convert(layer: Any, weight_name: str, parameter: Any) -> None:
    """Give the layer an FP8 copy of one weight, make it multiply with that, and free the bf16 weight."""
    values, scales = quantize(parameter.detach())
    parameter.fp8 = (values, scales)
    setattr(layer, f"{weight_name}_fp8", values)
    setattr(layer, f"{weight_name}_scales", scales)
    if weight_name == "weight":
        layer.quant_method = _Fp8LinearMethod()
        expose_input_quant_key(layer, layer.quant_method)
    else:
        layer.quant_method.apply = _apply_experts
    _free(parameter)


class _Fp8LinearMethod:
    """Takes the place of a linear layer's `quant_method`."""

    def input_quant_key(self) -> QuantKey:
        """Return the form of input that it takes. A norm before the layer then quantizes in its own kernel."""
        return kFp8DynamicTokenSym

    def apply(self, layer: Any, x: Tensor | QuantizedActivation, bias: Tensor | None = None) -> Tensor:
        """Multiply `x [tokens, in]` by the layer's weight, and return `[tokens, out]` in bf16."""
        quantized = as_quantized_activation(x, self.input_quant_key())
        if quantized is None:
            values, scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        else:
            values = quantized.data
            scales = quantized.scale
        return ops.cutlass_scaled_mm(values, layer.weight_fp8.T, scales, layer.weight_scales, torch.bfloat16, bias)


def _apply_experts(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
    """Takes the place of an MoE layer's `quant_method.apply`."""
    quant_config = moe_config.fp8_w8a8_moe_quant_config(
        layer.w13_weight_scales, layer.w2_weight_scales, per_act_token_quant=True, per_out_ch_quant=True
    )
    return fused_moe.fused_experts(
        x,
        layer.w13_weight_fp8,
        layer.w2_weight_fp8,
        topk_weights,
        topk_ids,
        activation=layer.activation,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        quant_config=quant_config,
    )


def _free(parameter: Tensor) -> None:
    """Free a parameter's memory. It keeps its shape, by which the sync knows what a worker holds."""
    parameter.data = parameter.new_zeros(()).expand(parameter.shape)


class Fp8Sync:
    """Takes one worker's converted parameters through a weight sync."""

    def __init__(self, parameters: check.Parameters, sent: check.SentTensors, rank: int, world_size: int) -> None:
        self._parameters: dict[str, Any] = dict(parameters)
        self._sent = sent
        self._rank = rank
        self._world_size = world_size
        self._parameter_of_tensor: dict[str, str] = {}
        """The converted parameter that each Hugging Face tensor is loaded into."""
        self._total_elements: dict[str, int] = {}
        """How many elements a sync sends for each converted parameter."""
        for name, parameter in parameters.items():
            if hasattr(parameter, "fp8"):
                tensors = sent.sources_of(name)
                self._parameter_of_tensor |= dict.fromkeys(tensors, name)
                sections = [section for tensor in tensors for section in sent.sections[tensor]]
                self._total_elements[name] = sum(_numel(section.region) for section in sections)
        self._missing_elements: dict[str, int] = {}
        """How many elements are still to come, for each parameter that has its bf16 memory now."""
        self._reset()

    def make_room(self, entries: Sequence[Entry]) -> None:
        """Allocate bf16 memory for the parameters that a bucket is about to be loaded into."""
        keys = {(entry.name, entry.region) for entry in entries}
        if keys & self._received:
            # A bucket that comes again means that a sync broke off, and that this is the next one.
            self._reset()
        self._received |= keys
        for entry in entries:
            name = self._parameter_of_tensor.get(check.bare_name(entry.name))
            if name is None:
                continue
            if name not in self._missing_elements:
                parameter = self._parameters[name]
                parameter.data = parameter.new_zeros(parameter.shape)
                self._missing_elements[name] = self._total_elements[name]
            self._missing_elements[name] -= _numel(entry.region)

    def quantize_complete(self) -> None:
        """Checksum, quantize and free the parameters that the last bucket completed."""
        complete = {name: self._parameters[name] for name, missing in self._missing_elements.items() if not missing}
        self._add_checksums(complete)
        for name, parameter in complete.items():
            for stored, new in zip(parameter.fp8, quantize(parameter.detach()), strict=True):
                stored.copy_(new)
            _free(parameter)
            del self._missing_elements[name]
            del self._unchecked[name]

    def finish(self) -> check.Holdings:
        """Return the checksums of all parameters. One that was never completed has zeros where a tensor is missing."""
        self._add_checksums(self._unchecked)
        holdings = self._holdings
        self._reset()
        return holdings

    def _add_checksums(self, parameters: check.Parameters) -> None:
        found = check.holdings(parameters, self._sent, self._rank, self._world_size)
        self._holdings.sums |= found.sums
        self._holdings.unexplained += found.unexplained

    def _reset(self) -> None:
        for name in self._missing_elements:
            _free(self._parameters[name])
        self._missing_elements = {}
        self._received: set[tuple[str, TensorSlice]] = set()
        self._holdings = check.Holdings()
        self._unchecked = dict(self._parameters)


def _numel(region: TensorSlice) -> int:
    return math.prod(slices.shape_of(region))
