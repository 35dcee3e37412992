"""Patches that every process of verl imports, so that it is not slowed by the way in which we install it.

Some of those processes have no GPU, so importing this module must not import FLA.
"""

from typing import Any
from unittest import mock

import torch
from torch._higher_order_ops import triton_kernel_wrap
from triton.backends.compiler import BaseBackend
from verl.utils import torch_functional

from model_bridges.kernels import patches


def use_fla_cross_entropy() -> None:
    """Give verl FLA's version of flash-attn's cross-entropy kernel. Without either, verl loops over the tokens."""

    def cross_entropy_loss(logits: torch.Tensor, labels: torch.Tensor, *, inplace_backward: bool) -> Any:
        from fla.modules import fused_cross_entropy

        return fused_cross_entropy.cross_entropy_loss(logits, labels, inplace_backward=inplace_backward)

    torch_functional.cross_entropy_loss = cross_entropy_loss
    torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE = True


def repair_mutation_analysis() -> None:
    """Let torch.compile see which tensors a Triton kernel writes, as it does with the Triton that torch 2.11 pins.

    For that analysis, torch turns a kernel's integers into constants, and still passes hints about their alignment.
    Triton 3.7 fails on those hints. torch then takes every input as written, and may copy it around each launch.
    """

    def no_hints(_alignment: str) -> list[Any]:
        return []

    without_hints = mock.patch.object(BaseBackend, "parse_attr", staticmethod(no_hints))
    triton_kernel_wrap.generate_ttir = without_hints(triton_kernel_wrap.generate_ttir)


use_fla_cross_entropy()
repair_mutation_analysis()
# The engine and the trainer would each compile their kernels' candidates on one core, for minutes.
patches.tune_in_parallel()
