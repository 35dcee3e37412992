"""This module chooses the folders where Triton, torch.compile and vLLM keep what they compile.

They replace files in place, which on a shared file system breaks a reader on another machine. So a machine leases a
numbered folder for as long as it runs. A later job takes the same folders, on whichever machines it gets.
"""

import fcntl
import functools
import itertools
import logging
import os
import socket
from pathlib import Path

FOLDERS = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "VLLM_CACHE_ROOT": "vllm"}
logger = logging.getLogger(__name__)


def use() -> None:
    """Set the cache folders for this process and those that it starts. A variable that the user has set stays."""
    if os.environ.keys() >= FOLDERS.keys():
        return
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron-rl")
    try:
        folder = lease(root, socket.gethostname())
    except OSError as error:
        logger.warning("Compiled kernels cannot be kept in %s (%s). Set XDG_CACHE_HOME.", root, error.strerror)
        return
    for variable, name in FOLDERS.items():
        os.environ.setdefault(variable, str(folder / name))


@functools.cache
def lease(root: Path, machine: str) -> Path:
    """The first folder that no other machine holds. The lease ends with this process."""
    for number in itertools.count():
        (folder := root / str(number)).mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / "lease", os.O_RDWR | os.O_CREAT)
        try:
            if _holder(descriptor, machine) == machine:
                break
        except OSError:  # This file system has no locks.
            folder = root / machine
            break
        os.close(descriptor)
    return folder


def _holder(descriptor: int, machine: str) -> str:
    """The machine that holds a lease. Its processes share a lock; whoever can have it alone writes its name."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(descriptor, os.pwrite(descriptor, machine.encode(), 0))
    except (BlockingIOError, PermissionError):
        pass
    fcntl.lockf(descriptor, fcntl.LOCK_SH)
    return os.pread(descriptor, 1024, 0).decode()
