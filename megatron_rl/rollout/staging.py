"""The buffer through which weights reach the engines: CUDA IPC on a GPU, shared memory elsewhere. Never a disk."""

import os
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from model_bridges import boxes, world
from model_bridges.mapping import is_experts
from model_bridges.weights import Entry, Weights

BUCKET_BYTES = 1 << 29


class Staging:
    """The tensors in buckets. Experts go a few at a time; any other tensor goes whole, however large."""

    def __init__(self, weights: Weights) -> None:
        self.buckets: list[list[Entry]] = []
        for name in sorted(weights.shapes, key=is_experts):
            dtype, whole = weights.dtype(name), boxes.whole(weights.shapes[name])
            for box in boxes.cut(whole, BUCKET_BYTES // dtype.itemsize) if is_experts(name) else [whole]:
                last = self.buckets[-1][-1] if self.buckets else None
                entry = Entry(name, box, dtype, last.end if last else 0)
                if last and entry.end <= BUCKET_BYTES and is_experts(last.name) == is_experts(name):
                    self.buckets[-1].append(entry)
                else:
                    self.buckets.append([Entry(name, box, dtype, 0)])
        capacity = max(bucket[-1].end for bucket in self.buckets)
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
