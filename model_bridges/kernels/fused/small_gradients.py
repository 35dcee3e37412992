"""Kernels add a small parameter's gradient straight into the trainer's float32 buffer, which saves three launches."""

import torch
from torch import Tensor


def destination(parameter: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """What to add the gradient to, and what to give autograd. Without a trainer, both are one new tensor."""
    if not parameter.requires_grad:
        return None, None
    if (buffer := vars(parameter).get("main_grad")) is not None:
        return buffer, None
    return (gradient := torch.zeros_like(parameter, dtype=torch.float32)), gradient
