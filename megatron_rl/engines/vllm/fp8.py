"""An FP8 engine multiplies in e4m3, with a scale for each output channel of a weight and for each token.

A sync loads bf16 as ever. Once a parameter is whole it is checksummed, quantised and freed, so few exist at a time.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_rl.weight_sync import check
from model_bridges import slices
from model_bridges.slices import TensorSlice
from model_bridges.weights import Entry

QUANTISED = r"(attn\.(qkv_proj|o_proj|in_proj_qkvz|out_proj)|mlp\.(gate_up|down)_proj)\.weight$|\.w(13|2)_weight$"
"""The embedding, the head, the gates, the routers, the shared experts and the vision encoder stay in bf16."""
LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """`[..., n]` -> its values in FP8, and their scales, `[..., 1]`."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / LARGEST
    return (x / scales).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), scales


def convert(model: Any) -> None:
    """Before it is compiled. The FP8 tensors are plain attributes, since sleep would copy buffers to the host."""
    for name, parameter in model.named_parameters():
        if re.search(QUANTISED, name):
            path, _, own = name.rpartition(".")
            layer, parameter.fp8 = model.get_submodule(path), quantise(parameter.detach())
            vars(layer).update({f"{own}_fp8": parameter.fp8[0], f"{own}_scales": parameter.fp8[1]})
            if own == "weight":
                layer.quant_method = _ScaledInside() if parameter.is_cuda and "qkv_proj" in name else _Linear()
                layer.register_buffer("unit_scale", parameter.fp8[1].new_ones(()), persistent=False)
            else:
                layer.quant_method.apply = _experts
            _free(parameter)


class _Linear:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """cuBLAS reads the weights faster than kernels that take the scales, which fuse into what follows."""
        (values, scales), unit = quantise(x.flatten(0, -2)), layer.unit_scale
        y = torch._scaled_mm(values, layer.weight_fp8.T, unit, unit, out_dtype=x.dtype) * scales * layer.weight_scales.T
        return (y if bias is None else y + bias).to(x.dtype).view(*x.shape[:-1], -1)


class _ScaledInside:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """For attention. Its Triton kernel is told this result's strides, which fusing the scales would change."""
        values, scales = quantise(x.flatten(0, -2))
        y = torch._scaled_mm(values, layer.weight_fp8.T, scales, layer.weight_scales.T, bias, out_dtype=x.dtype)
        return y.view(*x.shape[:-1], -1)


def _experts(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
    from vllm.model_executor.layers.fused_moe import config, fused_moe

    scales = config.fp8_w8a8_moe_quant_config(
        layer.w13_weight_scales, layer.w2_weight_scales, per_act_token_quant=True, per_out_ch_quant=True
    )
    share = {"global_num_experts": layer.global_num_experts, "expert_map": layer.expert_map}
    weights = layer.w13_weight_fp8, layer.w2_weight_fp8
    return fused_moe.fused_experts(x, *weights, topk_weights, topk_ids, layer.activation, quant_config=scales, **share)


def _free(parameter: Tensor) -> None:
    """It keeps its shape, by which the sync knows what a worker holds."""
    parameter.data = parameter.new_zeros(()).expand(parameter.shape)


class Fp8Sync:
    """One worker's converted parameters on their way through a sync."""

    def __init__(
        self, parameters: check.Parameters, sections: Mapping[str, Sequence[check.Section]], rank: int, ranks: int
    ) -> None:
        self._parameters: dict[str, Any] = dict(parameters)
        self._holdings = functools.partial(check.holdings, known=sections, rank=rank, ranks=ranks)
        sources = {name: check.sources_of(name, sections) for name, own in parameters.items() if hasattr(own, "fp8")}
        self._holders = {source: name for name, own in sources.items() for source in own}
        self._sizes = {
            name: sum(_size(section.box) for source in own for section in sections[source])
            for name, own in sources.items()
        }
        self._begin()

    def make_room(self, entries: Sequence[Entry]) -> None:
        """Before a bucket is loaded. One that comes again means that a sync broke off, and this is the next."""
        keys = {(entry.name, entry.box) for entry in entries}
        if keys & self._seen:
            self._begin()
        self._seen |= keys
        for entry in entries:
            if name := self._holders.get(check.bare_name(entry.name)):
                if name not in self._missing:
                    self._parameters[name].data = self._parameters[name].new_zeros(self._parameters[name].shape)
                self._missing[name] = self._missing.get(name, self._sizes[name]) - _size(entry.box)

    def quantise_whole(self) -> None:
        """After a bucket is loaded."""
        whole = {name: self._parameters[name] for name, missing in self._missing.items() if not missing}
        self._checked.sums |= (found := self._holdings(whole)).sums
        self._checked.unexplained += found.unexplained
        for name, parameter in whole.items():
            for kept, new in zip(parameter.fp8, quantise(parameter.detach()), strict=True):
                kept.copy_(new)
            _free(parameter)
            del self._missing[name], self._unchecked[name]

    def finish(self) -> check.Holdings:
        """Of all parameters. One that never became whole shows zeros where a tensor is missing."""
        checked, rest = self._checked, self._holdings(self._unchecked)
        self._begin()
        return check.Holdings(checked.sums | rest.sums, checked.unexplained + rest.unexplained)

    def _begin(self) -> None:
        for name in getattr(self, "_missing", ()):
            _free(self._parameters[name])
        self._missing: dict[str, int] = {}
        """The elements that are still to come, for each parameter that has its bf16 memory."""
        self._seen: set[tuple[str, TensorSlice]] = set()
        self._checked, self._unchecked = check.Holdings(), dict(self._parameters)


def _size(box: TensorSlice) -> int:
    return math.prod(slices.shape_of(box))
