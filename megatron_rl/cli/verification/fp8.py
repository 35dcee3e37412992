"""This module emulates FP8 in transformers' model, to show what our matrix products should lose under `model.fp8`."""

import re
from typing import Any

import torch
from torch import Tensor

PRODUCTS = r"layers\.\d+\..*_proj(_\w+)?$"
"""The linear layers of attention, Gated DeltaNet and the MLPs."""


def emulate(model: torch.nn.Module) -> None:
    """Weights and inputs are rounded to E4M3 and the outputs' gradients to E5M2, each tensor by its largest value."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and re.search(PRODUCTS, name):
            layer.weight.data = _rounded(layer.weight.data, torch.float8_e4m3fn)
            layer.register_forward_pre_hook(_round_input)
            layer.register_forward_hook(_round_gradient)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    scale = torch.finfo(dtype).max / x.abs().max().float().clamp(min=1e-30)
    return ((x.float() * scale).to(dtype).float() / scale).to(x.dtype)


def _round_input(_layer: Any, inputs: tuple[Tensor]) -> Tensor:
    (x,) = inputs
    return _rounded(x.detach(), torch.float8_e4m3fn) + (x - x.detach())


def _round_gradient(_layer: Any, _inputs: Any, output: Tensor) -> None:
    output.register_hook(lambda gradient: _rounded(gradient, torch.float8_e5m2))
