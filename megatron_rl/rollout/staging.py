"""The buffer through which weights reach the engines: CUDA IPC on a GPU, shared memory elsewhere. Never a disk."""

import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from megatron_rl.rollout.protocol import Entry
from model_bridges import world
from model_bridges.weights import Weights

BUCKET_BYTES = 1 << 29
ALIGNMENT = 256


class Staging:
    """The tensors in buckets. A bucket grows to the largest tensor, since engines load only whole ones."""

    def __init__(self, weights: Weights) -> None:
        sizes = {
            name: _padded(math.prod(shape) * weights.dtype(name).itemsize) for name, shape in weights.shapes.items()
        }
        capacity = max(*sizes.values(), min(BUCKET_BYTES, sum(sizes.values())))
        self.buckets: list[list[Entry]] = [[]]
        used = 0
        for name, size in sizes.items():
            if used + size > capacity:
                self.buckets.append([])
                used = 0
            self.buckets[-1].append(Entry(name, weights.shapes[name], weights.dtype(name), used))
            used += size
        if world.device().type == "cuda":
            self.buffer = torch.empty(capacity, dtype=torch.uint8, device=world.device())
        else:
            descriptor = os.memfd_create("weights")
            weakref.finalize(self, os.close, descriptor)
            self._path = f"/proc/{os.getpid()}/fd/{descriptor}"
            self.buffer = attach((self._path, capacity))

    def handle(self) -> Any:
        return reduce_tensor(self.buffer) if self.buffer.is_cuda else (self._path, len(self.buffer))


def attach(handle: Any) -> Tensor:
    if isinstance(handle[0], str):
        return torch.from_file(handle[0], shared=True, size=handle[1], dtype=torch.uint8)
    rebuild, arguments = handle
    # The trainer's GPU is the first that an engine sees.
    return rebuild(*arguments[:6], 0, *arguments[7:])


def views(buffer: Tensor, entries: Sequence[Entry]) -> dict[str, Tensor]:
    return {
        entry.name: buffer[entry.offset :].view(entry.dtype)[: math.prod(entry.shape)].view(entry.shape)
        for entry in entries
    }


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
