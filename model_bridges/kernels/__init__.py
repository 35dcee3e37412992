"""The operations inside the layers, twice: `plain` is torch and defines them, `fused` is the fast GPU version."""

from types import ModuleType

import torch

GPU_LOGITS = 1 << 30
CPU_LOGITS = 1 << 24
MAX_ROWS = 4096


def chunk_rows(vocab: int, on_gpu: bool) -> int:
    """Each chunk reads and writes the head's whole float32 gradient, which on a GPU only thousands of rows hide."""
    return max(1, min(MAX_ROWS, (GPU_LOGITS if on_gpu else CPU_LOGITS) // vocab))


def select(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """float32 stays with plain torch on a GPU too: the fused kernels multiply in lower precision."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        from model_bridges.kernels import fused

        fused.check_installation()
        return fused
    from model_bridges.kernels import plain

    return plain
