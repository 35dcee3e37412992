"""Turns the expandable segments of torch's CUDA allocator on and off in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OPTION = "expandable_segments"


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Allocate expandable segments inside the block, unless the user has given the allocator settings of their own.

    Without them, a block that one micro-batch has freed cannot grow for a slightly longer one. The allocator then
    holds up to half as much again as the activations take.
    """
    if not torch.cuda.is_available() or torch._C._accelerator_getAllocatorSettings():
        yield
        return
    torch._C._accelerator_setAllocatorSettings(f"{OPTION}:True")
    try:
        yield
    finally:
        # Empty settings alone would leave the option as it is.
        torch._C._accelerator_setAllocatorSettings(f"{OPTION}:False")
        torch._C._accelerator_setAllocatorSettings("")


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Allocate ordinary segments inside the block."""
    settings = torch._C._accelerator_getAllocatorSettings()
    if OPTION not in settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(f"{OPTION}:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
