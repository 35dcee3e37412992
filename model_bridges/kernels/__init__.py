"""The operations inside the layers, twice: `plain` is torch and defines them, `fused` is the fast GPU version."""

from types import ModuleType

import torch


def select(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """float32 stays with plain torch on a GPU too: the fused kernels multiply in lower precision."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        from model_bridges.kernels import fused

        fused.check_installation()
        return fused
    from model_bridges.kernels import plain

    return plain
