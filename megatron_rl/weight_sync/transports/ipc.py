"""The transport to colocated engines. A worker maps the buffer of the trainer's rank on its own GPU, and loads from it.

On a GPU the buffer is shared by CUDA IPC. Elsewhere it is a memory file.
"""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from megatron_rl.utils import allocator
from megatron_rl.weight_sync.transports.devices import gpu_uuid
from megatron_rl.weight_sync.transports.interface import Engines, Handle, Receive, Sender
from model_bridges.runtime import distributed
from model_bridges.weights import Entry


class IpcHandle(Handle, frozen=True):
    """A rank's buffer, which a process on the same machine and device can map."""

    size: int
    """In bytes."""
    arguments: tuple[Any, ...]
    """The path of a memory file, or the arguments of `rebuild_cuda_tensor` that follow the device."""
    gpu: str | None
    """The GPU's UUID, or None for a memory file."""

    def open(self, index: int) -> Receive:
        buffer = self.map()
        return lambda entries, size: buffer

    def map(self) -> Tensor:
        """Return the buffer as a uint8 tensor of this process."""
        if self.gpu is None:
            return torch.from_file(self.arguments[0], shared=True, size=self.size, dtype=torch.uint8)
        # torch copies a strided slice with a kernel on the source's GPU, and weights that can sleep are accessible
        # only from their own GPU.
        if self.gpu != gpu_uuid():
            raise RuntimeError(f"a worker on GPU {gpu_uuid()} was given the weights on GPU {self.gpu}")
        # The tensor's class, shape, stride and offset, and its storage's class and dtype.
        layout = (Tensor, torch.Size([self.size]), (1,), 0, torch.storage.TypedStorage, torch.uint8)
        # The engine numbers the GPUs differently from the trainer, so it gives its own index.
        return rebuild_cuda_tensor(*layout, torch.cuda.current_device(), *self.arguments)


@dataclass(frozen=True, kw_only=True)
class SharedBuffer:
    """A rank's uint8 buffer, with the handle by which another process on this machine maps it."""

    tensor: Tensor
    handle: IpcHandle
    exported: Tensor | None = None
    """On a GPU, the same memory as a storage of its own, which keeps the handle valid.

    torch counts the processes that still map an exported storage, and frees it only once that count is 0. Several
    engines may map this one, and each may be killed. So the count is set to 0, and only `tensor` owns the memory.
    """


class IpcSender(Sender):
    """Shares one buffer per rank with the engines that run on each `tp` consecutive ranks' GPUs.

    The constructor is collective.
    """

    def __init__(self, tp: int) -> None:
        self._tp = tp
        self._group = distributed.new_subgroup(tp) if tp > 1 else None
        """The ranks on the engine's GPUs."""
        self._buffer: SharedBuffer | None = None
        self._handles: list[Handle] = []

    def share(self, size: int) -> tuple[Tensor, list[Handle]]:
        """Return this rank's buffer, and a handle for each of the engine's workers. Collective.

        The first call allocates `size` bytes, and later calls return the same buffer until it is withdrawn.
        """
        if self._buffer is None:
            self._buffer = shared_buffer(size)
            self._handles = [self._buffer.handle] * self._tp
            if self._group:
                dist.all_gather_object(self._handles, self._buffer.handle, group=self._group)
        return self._buffer.tensor, self._handles

    async def send(self, bucket: Tensor, entries: Sequence[Entry], engines: Engines) -> None:
        # The bucket is already in the shared buffer. No worker may read one that its rank is filling.
        with self._between_barriers():
            await engines.load(entries)

    @contextmanager
    def withdrawing(self) -> Iterator[None]:
        """Free this rank's buffer after the block, in which the engines must unmap it. Collective."""
        assert self._buffer is not None
        # An engine that unmaps the buffer lowers torch's count below 0, after which `exported` would never be freed.
        self._buffer = replace(self._buffer, exported=None)
        try:
            with self._between_barriers():
                yield
        finally:
            self._buffer = None

    def close(self) -> None:
        self._buffer = None
        if self._group:
            distributed.close_channel(self._group)
            self._group = None

    @contextmanager
    def _between_barriers(self) -> Iterator[None]:
        """Make the ranks on the engine's GPUs wait for each other before and after the block."""
        self._barrier()
        try:
            yield
        finally:
            self._barrier()

    def _barrier(self) -> None:
        if self._group:
            dist.barrier(self._group)


def shared_buffer(size: int) -> SharedBuffer:
    """Allocate a buffer of `size` bytes on this rank's device."""
    if distributed.device().type == "cuda":
        return _cuda_buffer(size)
    return _memory_file_buffer(size)


def _cuda_buffer(size: int) -> SharedBuffer:
    # Sharing an expandable segment takes `pidfd_getfd`, which containers often forbid.
    with allocator.without_expandable_segments():
        buffer = torch.empty(size, dtype=torch.uint8, device=distributed.device())
    exported = torch.from_dlpack(buffer)
    # These are the arguments of `rebuild_cuda_tensor`. The first seven are the layout and the device's index.
    _, arguments = reduce_tensor(exported)
    counter_handle, counter_offset = arguments[11:13]
    torch.UntypedStorage._release_ipc_counter(counter_handle, counter_offset, device=buffer.device.index)
    handle = IpcHandle(size=size, arguments=arguments[7:], gpu=gpu_uuid())
    return SharedBuffer(tensor=buffer, handle=handle, exported=exported)


def _memory_file_buffer(size: int) -> SharedBuffer:
    descriptor = os.memfd_create("weights")
    handle = IpcHandle(size=size, arguments=(f"/proc/{os.getpid()}/fd/{descriptor}",), gpu=None)
    buffer = handle.map()
    weakref.finalize(buffer, os.close, descriptor)
    return SharedBuffer(tensor=buffer, handle=handle)
