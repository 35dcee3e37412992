"""Threads that move tensors between files and memory, each through host buffers that it reuses.

One thread copies and checksums only 1 to 2 GB per second, and the first write to new memory costs as much again.
"""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from model_bridges.runtime import distributed

MAX_THREADS = 8
BUFFER_BYTES = 64 << 20
"""The size of a reused buffer, which holds a streamed chunk in float32. A thread needs about two at a time."""

_thread_state = threading.local()


def count() -> int:
    """Return the number of threads that a rank uses. Even on one core, one can work while another waits for a disk."""
    cores = len(os.sched_getaffinity(0)) // distributed.local_size()
    return max(2, min(cores, MAX_THREADS))


def run_each[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Call `work` for each item on `count()` threads, and return the results in the order of the items.

    After an error no further item is started. Once all threads have ended, the earliest item's error is raised.
    `work` must not call a collective.
    """
    pending = list(reversed(range(len(items))))
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    lock = threading.Lock()
    # The threads use the caller's GPU and stream. An export on the CPU must not start to use a GPU.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def take_index() -> int | None:
        with lock:
            return pending.pop() if pending and not errors else None

    def run() -> None:
        _thread_state.spare_buffers = []
        while (index := take_index()) is not None:
            try:
                if stream is not None:
                    torch.cuda.set_device(stream.device)
                    torch.cuda.set_stream(stream)
                results[index] = work(items[index])
            except BaseException as error:
                errors[index] = error

    # An executor's threads would keep a failed run from exiting while its background save is stuck on a disk.
    threads = [threading.Thread(target=run, daemon=True) for _ in range(min(count(), len(items)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        # After Ctrl-C, the caller closes the files that the threads are using.
        with lock:
            pending.clear()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def has_buffers() -> bool:
    """Return whether this is a thread of `run_each`, in which `empty` reuses memory."""
    return hasattr(_thread_state, "spare_buffers")


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor in host memory, for values that are needed only briefly.

    In a thread of `run_each`, its memory is used again once the tensor and all of its views are gone. If the process
    uses a GPU, that memory is pinned.
    """
    num_bytes = math.prod(shape) * dtype.itemsize
    if not has_buffers() or not 0 < num_bytes <= BUFFER_BYTES:
        return torch.empty(shape, dtype=dtype)
    spare_buffers = _thread_state.spare_buffers
    if spare_buffers:
        buffer = spare_buffers.pop()
    else:
        buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=torch.cuda.is_initialized())
    # The result's storage keeps this array alive, and is exactly as large.
    lent = buffer.numpy()[:num_bytes]
    weakref.finalize(lent, spare_buffers.append, buffer).atexit = False
    return torch.from_numpy(lent).view(dtype).view(shape)
