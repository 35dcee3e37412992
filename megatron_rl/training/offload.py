"""This module keeps tensors in host memory while they are not needed."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from model_bridges.runtime import distributed


def host_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Return `count` zeros in host memory, which is pinned for fast copies if there is a GPU.

    torch's `pin_memory` is not used, because it would round the size up to a power of two.
    """
    tensor = torch.zeros(count, dtype=dtype)
    if distributed.device().type == "cuda" and count:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        unpin = weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr())
        unpin.atexit = False
    return tensor


class HostWeights:
    """Keeps frozen parameters in host memory. Until `upload` or outside of `on_device`, the parameters are empty."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.copies: dict[Tensor, Tensor] = {}
        """Each parameter's values in host memory."""
        for parameter in parameters:
            copy = host_zeros(parameter.numel(), parameter.dtype).view(parameter.shape)
            self.copies[parameter] = copy.copy_(parameter.detach())
        self.release()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Give the parameters their values for the duration of the block."""
        try:
            self.upload()
            yield
        finally:
            self.release()

    def upload(self) -> None:
        """Give the parameters their values."""
        for parameter, copy in self.copies.items():
            if not parameter.numel():
                parameter.data = copy.to(distributed.device(), non_blocking=True)

    def release(self) -> None:
        """Empty the parameters, which frees their memory on the device."""
        for parameter in self.copies:
            parameter.data = parameter.new_empty(0)
