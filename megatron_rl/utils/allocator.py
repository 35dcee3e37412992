"""Turns the expandable segments of torch's CUDA allocator on and off in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OPTION = "expandable_segments"


def use_expandable_segments() -> None:
    """Turn expandable segments on, unless the user has given the allocator settings of their own.

    Without them, a block that one micro-batch has freed cannot grow for a slightly longer one. The allocator then
    holds up to half as much again as the activations take.
    """
    if torch.cuda.is_available() and not torch._C._accelerator_getAllocatorSettings():
        torch._C._accelerator_setAllocatorSettings(f"{OPTION}:True")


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
