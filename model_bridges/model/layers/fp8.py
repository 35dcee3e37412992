"""These linear layers multiply in FP8, with a scale for each token and each channel, and need no other library.

A weight's gradient stays a bf16 product, which adds straight into the float32 buffer.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from model_bridges.errors import UserError
from model_bridges.model.layers.linear import ColumnLinear, RowLinear
from model_bridges.runtime import distributed

MULTIPLE = 16


def use_in(model: nn.Module) -> None:
    """Switch attention, Gated DeltaNet and the MLPs over. The head, routed experts and vision encoder stay."""
    if not distributed.has_fp8():
        raise UserError(
            f"model.fp8 needs an Ada or Hopper GPU, or a later one, and not {torch.cuda.get_device_name()}."
        )
    for name, layer in model.named_modules():
        if isinstance(layer, ColumnLinear | RowLinear):
            check_shape(name, layer.weight)
            layer.product = functools.partial(_Product.apply, layer.weight, layer.build.kernels)


def check_shape(name: str, weight: Tensor) -> None:
    if any(size % MULTIPLE for size in weight.shape):
        raise UserError(
            f"model.fp8 needs multiples of {MULTIPLE}, and a rank's part of {name} is {tuple(weight.shape)}. "
            "Lower parallel.tp, or remove model.fp8."
        )


@contextlib.contextmanager
def quantising_once() -> Iterator[None]:
    """Weights do not change inside, so all micro-batches share their FP8 copies. Leaving frees those."""
    try:
        yield
    finally:
        _quantised.cache_clear()


@functools.cache
def _quantised(weight: Tensor, kernels: ModuleType, transposed: bool) -> tuple[Tensor, Tensor]:
    return kernels.quantise_rows(weight.detach().T if transposed else weight.detach())


def _multiply(x: Tensor, weight: Tensor, kernels: ModuleType, transposed: bool) -> Tensor:
    rows = kernels.quantise_rows(x.flatten(0, -2))
    return kernels.fp8_product(rows, _quantised(weight, kernels, transposed)).view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, kernels: ModuleType, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.kernels = weight, kernels
        return _multiply(x, weight, kernels, transposed=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, None, Tensor]:
        (x,), dy = ctx.saved_tensors, dy.contiguous()
        if ctx.weight.requires_grad:
            ctx.kernels.accumulate_product(ctx.weight.main_grad, dy.flatten(0, -2).T, x.flatten(0, -2))
        return None, None, _multiply(dy, ctx.weight, ctx.kernels, transposed=True)
