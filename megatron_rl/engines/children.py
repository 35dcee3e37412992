"""This module spawns the engines' processes. It imports no torch, so one can start before the trainer has."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from megatron_rl.utils.variables import inherited_variables


@dataclass(frozen=True)
class Child:
    """It imports torch. Told its kind and its variables, it imports that engine's library. Then it awaits a model."""

    process: subprocess.Popen[bytes]
    connection: Connection

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


spares: list[Child] = []
"""Started before their engines, which take them."""


def spawn(output: Any = subprocess.DEVNULL, listener: socket.socket | None = None) -> Child:
    ours, theirs = Pipe()
    descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "megatron_rl.engines.rpc.serving", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            env=inherited_variables(),
            start_new_session=True,
        )
    return Child(process, ours)


def dismiss_spares(keep: int = 0) -> None:
    while len(spares) > keep:
        spares.pop().kill()
