"""The layers' operations exist twice: `plain` is torch and defines them, and `fused` is the fast GPU version."""

from types import ModuleType

import torch

GPU_LOGITS = 1 << 30
CPU_LOGITS = 1 << 24
MAX_ROWS = 4096
SCORED_HEAD_DIM, GPU_SCORES = 256, 1 << 30
"""On Hopper, the backward pass of attention with such heads stores so many scores at a time."""


def chunk_rows(vocab: int, on_gpu: bool) -> int:
    """Rows in a chunk of logits. Each chunk touches the head's whole float32 gradient, so a GPU needs thousands."""
    return max(1, min(MAX_ROWS, (GPU_LOGITS if on_gpu else CPU_LOGITS) // vocab))


def select(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The kernels to use. float32 stays with plain torch on a GPU too: the fused ones multiply in lower precision."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        from model_bridges.kernels import fused

        fused.check_installation()
        return fused
    from model_bridges.kernels import plain

    return plain
