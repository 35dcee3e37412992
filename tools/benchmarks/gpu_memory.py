"""Readings of the whole GPU's memory, and a limit on what this process may use."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from benchmarks.workload import GIB
from model_bridges.runtime import distributed

MEMORY_LIMIT = 76 * GIB
"""The GPU memory that the LoRA row and the offloading row may use."""


@contextlib.contextmanager
def watching_memory() -> Iterator[list[float]]:
    """Yield a list to which a thread appends `used_gib()` ten times per second."""
    used = [used_gib()]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            used.append(used_gib())

    distributed.start_thread(watch)
    try:
        yield used
    finally:
        stop.set()


def used_gib() -> float:
    """Return the GPU memory that all processes use together, or 0 without a GPU."""
    if not torch.cuda.is_available():
        return 0.0
    free, total = torch.cuda.mem_get_info()
    return (total - free) / GIB


def reserved_gib() -> float:
    """Return the most GPU memory that torch's allocator has held in this process, or 0 without a GPU."""
    return torch.cuda.max_memory_reserved() / GIB if torch.cuda.is_available() else 0.0


def limit_memory(limit: int = MEMORY_LIMIT) -> None:
    """Limit torch's allocator in this process to `limit` bytes of the GPU."""
    if torch.cuda.is_available():
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
