"""This module keeps tensors in host memory while they are not needed."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from model_bridges.runtime import distributed


def host_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Page-locked, for fast copies. `pin_memory` would round the size up to a power of two."""
    tensor = torch.zeros(count, dtype=dtype)
    if distributed.device().type == "cuda" and count:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor


class HostWeights:
    """Frozen parameters that are on the device only inside `resident`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._copies = {p: host_zeros(p.numel(), p.dtype).view(p.shape).copy_(p.detach()) for p in parameters}
        self._release()

    @contextmanager
    def resident(self) -> Iterator[None]:
        for parameter, copy in self._copies.items():
            parameter.data = copy.to(distributed.device(), non_blocking=True)
        yield
        self._release()

    def _release(self) -> None:
        for parameter in self._copies:
            parameter.data = parameter.new_empty(0)
